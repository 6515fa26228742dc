//! A real PostgreSQL on loopback, installed and started by the tests.

use std::{
    os::unix::{fs::chown, process::CommandExt},
    path::PathBuf,
    process::Command,
};

use deadpool_postgres::tokio_postgres::{self, Client, Config, NoTls};
use trueup_test::{Package, Process, ScratchDir, Signal, free_port};

const NOBODY: u32 = 65_534;
const PASSWORD: &str = "admin-canary";
const SETTINGS: [&str; 7] = [
    "listen_addresses=127.0.0.1",
    "unix_socket_directories=",
    "dynamic_shared_memory_type=mmap",
    "max_connections=200",
    "fsync=off",
    "max_wal_size=64MB",
    // An unoptimised client spends a tenth of a second on the usual 4,096.
    "scram_iterations=1",
];

pub(crate) struct Postgres {
    process: Option<Process>,
    dir: ScratchDir,
    port: u16,
}

/// PostgreSQL refuses to run as root, and another user cannot read root's cache.
fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

async fn program(name: &str) -> PathBuf {
    let package = Package::new("postgresql", "18.6");
    let package = if is_root() { package.cached_in("/var/cache/trueup") } else { package };
    package.program(name).await.unwrap()
}

impl Postgres {
    /// A new server with the superuser `postgres`, and the role `operator`, which is none.
    pub(crate) async fn new() -> Self {
        let mut this = Self { process: None, dir: ScratchDir::new().unwrap(), port: free_port().unwrap() };
        std::fs::write(this.dir.path().join("password"), PASSWORD).unwrap();
        if is_root() {
            for path in [this.dir.path(), &this.dir.path().join("password")] {
                chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
            }
        }
        let mut options = vec!["--username=postgres", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"];
        options.extend(["--encoding=UTF8", "--locale=C"]);
        options.extend(SETTINGS.iter().flat_map(|setting| ["--set", *setting]));
        let mut initdb = this.spawn("initdb", &options).await;
        assert!(initdb.wait().await.unwrap().success(), "{}", initdb.output());
        this.start().await;
        this.run(&format!("CREATE ROLE operator LOGIN CREATEDB CREATEROLE PASSWORD '{PASSWORD}'")).await;
        this
    }

    async fn spawn(&self, name: &str, options: &[&str]) -> Process {
        let mut command = Command::new(program(name).await);
        command.current_dir(self.dir.path()).args(["-D", "data"]).args(options);
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        Process::spawn_logged(&mut command, self.dir.path().join("log")).unwrap()
    }

    pub(crate) async fn start(&mut self) {
        let mut process = self.spawn("postgres", &["-p", &self.port.to_string()]).await;
        process.wait_until(async || self.connect("postgres", PASSWORD, "postgres").await.is_ok()).await.unwrap();
        self.process = Some(process);
    }

    pub(crate) async fn stop(&mut self) {
        let mut process = self.process.take().unwrap();
        process.signal(Signal::INT);
        process.wait().await.unwrap();
    }

    pub(crate) fn url(&self) -> String {
        format!("postgres://operator:{PASSWORD}@127.0.0.1:{}/postgres", self.port)
    }

    pub(crate) async fn connect(
        &self,
        user: &str,
        password: &str,
        database: &str,
    ) -> Result<Client, tokio_postgres::Error> {
        let mut config = Config::new();
        config.host("127.0.0.1").port(self.port).user(user).password(password).dbname(database);
        let (client, connection) = config.connect(NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    pub(crate) async fn superuser_in(&self, database: &str) -> Client {
        self.connect("postgres", PASSWORD, database).await.unwrap()
    }

    /// Runs statements as the superuser.
    pub(crate) async fn run(&self, statements: &str) {
        self.superuser_in("postgres").await.batch_execute(statements).await.unwrap();
    }

    /// The roles and databases whose names contain `text`, in order.
    pub(crate) async fn holdings(&self, text: &str) -> Vec<String> {
        let query = "SELECT 'role ' || rolname FROM pg_roles WHERE strpos(rolname, $1) > 0 UNION \
                     SELECT 'database ' || datname || ' of ' || pg_get_userbyid(datdba) \
                     FROM pg_database WHERE strpos(datname, $1) > 0 ORDER BY 1";
        self.superuser_in("postgres").await.query(query, &[&text]).await.unwrap().iter().map(|row| row.get(0)).collect()
    }
}
