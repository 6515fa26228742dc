//! Child processes, folders and ports for servers that a test starts. Nothing here outlives the test process, even
//! if that is killed: a watchdog shell reads a pipe from it, and cleans up when the pipe closes.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    net::Ipv4Addr,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;
use tokio::net::{TcpSocket, TcpStream};

use crate::wait::Pace;

/// A shell that runs a script once this process is gone. It leads a new process group, out of reach of Ctrl-C.
#[derive(Debug)]
struct Watchdog(Child);

impl Watchdog {
    fn spawn(script: &str, argument: impl AsRef<OsStr>) -> Result<Self> {
        Command::new("/bin/sh")
            .args(["-c", &format!("trap '' HUP; read _; {script}"), "trueup-watchdog"])
            .arg(argument)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(Self)
            .context("could not start /bin/sh")
    }

    fn group(&self) -> Pid {
        Pid::from_child(&self.0)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // The watchdog is not reaped yet, so the group's id cannot have been reused.
        let _ = kill_process_group(self.group(), Signal::KILL);
        let _ = self.0.wait();
    }
}

/// A child process that is killed, with its process group, when this is dropped or the test process dies.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    log: Option<PathBuf>,
    watchdog: Watchdog,
}

impl Process {
    /// Starts `command` with no input. Its output goes wherever the command says: by default, to ours.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let program = PathBuf::from(command.get_program());
        // The child joins the watchdog's group, so it is guarded from its first instruction.
        let watchdog = Watchdog::spawn("kill -s KILL 0", &program)?;
        let child = command
            .stdin(Stdio::null())
            .process_group(watchdog.group().as_raw_pid())
            .spawn()
            .with_context(|| format!("could not start {}", program.display()))?;
        let name = program.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { name, child, log: None, watchdog })
    }

    /// Starts `command` with its output appended to the file `log`, whose end is quoted if it fails.
    pub fn spawn_logged(command: &mut Command, log: impl AsRef<Path>) -> Result<Self> {
        let log = log.as_ref();
        let file = File::options().create(true).append(true).open(log);
        let file = file.with_context(|| format!("could not open the log {}", log.display()))?;
        let mut process = Self::spawn(command.stdout(file.try_clone()?).stderr(file))?;
        process.log = Some(log.into());
        Ok(process)
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All output so far, if it was started with [`spawn_logged`](Self::spawn_logged).
    pub fn output(&self) -> String {
        let bytes = self.log.as_ref().and_then(|log| fs::read(log).ok()).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// How it ended, or `None` while it runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Polls `probe` until it is true. Fails, quoting the log, if the process exits or the wait times out.
    pub async fn wait_until(&mut self, mut probe: impl AsyncFnMut() -> bool) -> Result<()> {
        let mut pace = Pace::new();
        while !probe().await {
            if let Some(status) = self.exit_status() {
                bail!("{} ended ({status}) before it was ready{}", self.name, self.last_words());
            }
            if !pace.again().await {
                bail!("{} did not become ready in time{}", self.name, self.last_words());
            }
        }
        Ok(())
    }

    /// Waits until something accepts connections on a loopback port, as [`wait_until`](Self::wait_until) does.
    pub async fn wait_for_port(&mut self, port: u16) -> Result<()> {
        self.wait_until(async || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.is_ok()).await
    }

    /// Waits for it to exit. Fails, quoting the log, if the wait times out.
    pub async fn wait(&mut self) -> Result<ExitStatus> {
        let mut pace = Pace::new();
        loop {
            if let Some(status) = self.exit_status() {
                return Ok(status);
            }
            if !pace.again().await {
                bail!("{} did not exit in time{}", self.name, self.last_words());
            }
        }
    }

    /// Sends SIGTERM and waits for it to exit.
    pub async fn terminate(&mut self) -> Result<ExitStatus> {
        self.signal(Signal::TERM);
        self.wait().await
    }

    /// Sends a signal to the process alone, unless it has exited.
    pub fn signal(&mut self, signal: Signal) {
        if self.exit_status().is_none() {
            let _ = kill_process(Pid::from_child(&self.child), signal);
        }
    }

    /// Stops it dead, with its process group, and returns when it is gone.
    pub fn kill(&mut self) {
        let _ = kill_process_group(self.watchdog.group(), Signal::KILL);
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    fn last_words(&self) -> String {
        let output = self.output();
        let lines: Vec<_> = output.lines().collect();
        match &lines[lines.len().saturating_sub(20)..] {
            [] => String::new(),
            last => format!("; its log ends with:\n{}", last.join("\n")),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A private temporary folder that is removed when this is dropped or the test process dies.
#[derive(Debug)]
pub struct ScratchDir {
    dir: TempDir,
    _watchdog: Watchdog,
}

impl ScratchDir {
    /// Makes one in memory (`/dev/shm`) if 2 GiB are free there, so that syncing costs nothing, and otherwise in the
    /// system's temporary folder.
    pub fn new() -> Result<Self> {
        let roomy = rustix::fs::statvfs("/dev/shm").is_ok_and(|fs| fs.f_bavail.saturating_mul(fs.f_frsize) >= 2 << 30);
        let parent = if roomy { "/dev/shm".into() } else { std::env::temp_dir() };
        let dir = tempfile::Builder::new()
            .prefix("trueup-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir_in(&parent)
            .with_context(|| format!("could not make a folder in {}", parent.display()))?;
        // The pause lets the other watchdogs first kill whatever writes here.
        let watchdog = Watchdog::spawn(r#"sleep 1; rm -rf -- "$1""#, dir.path())?;
        Ok(Self { dir, _watchdog: watchdog })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.dir.path()
    }
}

/// A loopback port that is free now, and that this process has not been given lately.
///
/// It lies below the range that the system gives to outgoing connections, so a server can restart on it.
pub fn free_port() -> Result<u16> {
    const FIRST: u32 = 12_000;
    const COUNT: u32 = 20_000;
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(fastrand::u32(..COUNT)));
    (0..COUNT)
        .map(|_| (FIRST + NEXT.fetch_add(1, Ordering::Relaxed) % COUNT) as u16)
        .find(|&port| bind(port).is_ok())
        .context("no loopback port is free")
}

/// Binds without listening, which is also the way to probe a port: a listener could live on in a child that another
/// thread is forking, and hold the port.
pub(crate) fn bind(port: u16) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
    Ok(socket)
}
