//! A contender's process, seen from outside: what it prints, and the CPU, memory and connections that it uses.

use std::{
    collections::{HashSet, VecDeque},
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use tokio::{sync::mpsc, time::sleep};
use trueup_test::{Process, Signal};

use crate::{
    cluster::Cluster,
    contender::{Contender, Job},
    work_dir,
};

const TICK: Duration = Duration::from_millis(10);
/// A process is quiet once it spends less than `QUIET_CPU` in `QUIET_WINDOW`.
const QUIET_WINDOW: Duration = Duration::from_millis(500);
const QUIET_CPU: Duration = Duration::from_millis(5);
const PATIENCE: Duration = Duration::from_mins(3);

pub(crate) struct Running {
    pub(crate) started: Instant,
    contender: Contender,
    process: Process,
    lines: mpsc::UnboundedReceiver<String>,
    log: PathBuf,
}

impl Running {
    pub(crate) fn start(contender: Contender, job: Job, cluster: &Cluster) -> Result<Self> {
        let mut command = contender.command(job, &cluster.plane.kubeconfig());
        let log = work_dir("logs")?.join(format!("{contender}.log"));
        let (output, input) = std::io::pipe()?;
        let mut file = File::create(&log)?;
        command.stdout(input.try_clone()?).stderr(input);
        let process = Process::spawn(&mut command)?;
        let started = Instant::now();
        let (sender, lines) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            for line in BufReader::new(output).lines().map_while(Result::ok) {
                _ = writeln!(file, "{line}");
                _ = sender.send(line);
            }
        });
        Ok(Self { started, contender, process, lines, log })
    }

    /// Awaits `work`, unless the process ends.
    pub(crate) async fn during<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let process = &mut self.process;
        let failure = async {
            loop {
                sleep(Duration::from_millis(200)).await;
                if let Some(status) = process.exit_status() {
                    bail!("it ended with {status}");
                }
            }
        };
        let outcome = tokio::select! { done = work => done, failed = failure => failed };
        outcome.with_context(|| format!("while {} ran (its log is {})", self.contender, self.log.display()))
    }

    async fn says(&mut self, what: &str, matches: impl Fn(&str) -> bool) -> Result<()> {
        while let Ok(Some(line)) = tokio::time::timeout(PATIENCE, self.lines.recv()).await {
            if matches(&line) {
                return Ok(());
            }
        }
        bail!("{} never printed `{what}`: see {}", self.contender, self.log.display())
    }

    pub(crate) async fn prints(&mut self, expected: &str) -> Result<()> {
        self.says(expected, |line| line == expected).await
    }

    /// The peers print when their caches have synced, and trueup logs it. Polling a probe would cost them CPU.
    pub(crate) async fn synced(&mut self) -> Result<()> {
        match self.contender {
            Contender::Trueup => self.says("started", |line| line.contains(" started controller=")).await,
            // Its own two controllers start earlier, with no page in their caches.
            Contender::TrueupGlue => {
                self.says("started", |line| line.contains(" started controller=") && line.contains("op-webpage")).await
            }
            _ => self.prints("synced").await,
        }
    }

    /// Waits until the process is quiet, and returns when that began.
    pub(crate) async fn quiet(&mut self) -> Result<Instant> {
        let (pid, began) = (self.process.id(), Instant::now());
        self.during(async {
            let mut readings = VecDeque::new();
            loop {
                let cpu = cpu_time(pid)?;
                readings.push_back((Instant::now(), cpu));
                while readings.pop_front_if(|(_, earlier)| cpu.saturating_sub(*earlier) > QUIET_CPU).is_some() {}
                if let Some(&(since, _)) = readings.front().filter(|(since, _)| since.elapsed() >= QUIET_WINDOW) {
                    return Ok(since);
                }
                ensure!(began.elapsed() < PATIENCE, "it never went quiet");
                sleep(TICK).await;
            }
        })
        .await
    }

    pub(crate) fn signal(&mut self, signal: Signal) {
        self.process.signal(signal);
    }

    /// Seconds of CPU so far, in all its threads, past and present.
    pub(crate) fn cpu(&self) -> Result<f64> {
        Ok(cpu_time(self.process.id())?.as_secs_f64())
    }

    /// Its highest resident memory so far, in MiB.
    pub(crate) fn peak_memory(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
        Ok(kib.with_context(|| format!("{} has ended", self.contender))?.parse::<f64>()? / 1024.0)
    }

    /// Its open TCP connections to a port.
    pub(crate) fn connections(&self, port: u16) -> Result<usize> {
        let pid = self.process.id();
        let files: HashSet<_> =
            fs::read_dir(format!("/proc/{pid}/fd"))?.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok()).collect();
        let remote = format!(":{port:04X}");
        let table = fs::read_to_string(format!("/proc/{pid}/net/tcp"))?;
        let is_ours = |row: &&str| match row.split_whitespace().collect::<Vec<_>>()[..] {
            [_, _, to, _, _, _, _, _, _, inode, ..] => {
                to.ends_with(&remote) && files.contains(&PathBuf::from(format!("socket:[{inode}]")))
            }
            _ => false,
        };
        Ok(table.lines().filter(is_ours).count())
    }
}

/// The scheduler counts nanoseconds, but only for living threads. The process's own total keeps the time of threads
/// that have ended, in ticks of 10 ms. Both fall short of the truth, so the greater is the nearer.
fn cpu_time(pid: u32) -> Result<Duration> {
    let number = |text: &str, field| text.split_whitespace().nth(field)?.parse::<u64>().ok();
    let threads = fs::read_dir(format!("/proc/{pid}/task")).context("the benchmark needs Linux's /proc")?;
    let nanos = threads.filter_map(|task| number(&fs::read_to_string(task.ok()?.path().join("schedstat")).ok()?, 0));
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let ticks: u64 = [11, 12].into_iter().filter_map(|field| number(after_name, field)).sum();
    Ok(Duration::from_nanos(nanos.sum()).max(Duration::from_millis(ticks * 10)))
}
