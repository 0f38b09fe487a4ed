//! A PostgreSQL server of the test's own, which it may stop and start.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use super::user::NOBODY;
use super::{Process, loopback_address, tool, wait_until};

pub(crate) struct Postgres {
    pub url: String,
    server: Option<Process>,
    address: String,
    settings: Vec<String>,
    folder: tempfile::TempDir,
}

impl Postgres {
    /// `settings` are `name=value`.
    pub(crate) fn start(settings: &[&str]) -> Self {
        let (folder, address) = (tempfile::tempdir().unwrap(), loopback_address());
        // PostgreSQL refuses to run as root.
        if nix::unistd::geteuid().is_root() {
            std::os::unix::fs::chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let settings = settings.iter().map(|&setting| setting.to_owned()).collect();
        let mut postgres = Self {
            url: format!("postgres://remuda@{address}/postgres"),
            server: None,
            address,
            settings,
            folder,
        };
        Process::spawn(postgres.command("initdb").args([
            "--username=remuda",
            "--auth=trust",
            "--no-sync",
            "--encoding=UTF8",
        ]))
        .wait()
        .exits(0);
        let rules = postgres.folder.path().join("data/pg_hba.conf");
        std::fs::write(rules, "host all all 127.0.0.0/8 trust\n").unwrap();
        postgres.restart();
        postgres
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(tool(program));
        command
            .env_clear()
            .env("PGDATA", self.folder.path().join("data"))
            .env("HOME", self.folder.path())
            .current_dir(self.folder.path());
        if nix::unistd::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// An immediate shutdown, as in a crash.
    fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            server.signal(Signal::SIGQUIT);
            server.wait();
        }
    }

    pub(crate) fn restart(&mut self) {
        self.stop();
        let (host, port) = self.address.split_once(':').unwrap();
        let mut command = self.command("postgres");
        command
            .args(["-h", host, "-p", port, "-k", ""])
            .args(self.settings.iter().flat_map(|setting| ["-c", setting]));
        let mut server = Process::spawn(&mut command);
        wait_until("PostgreSQL", || {
            assert!(!server.has_ended(), "{}", server.stderr());
            server.stderr().contains("ready to accept connections")
        });
        self.server = Some(server);
    }

    /// Replaces `pg_hba.conf`, and waits until the server goes by it.
    pub(crate) fn set_access(&mut self, rule: &str) {
        std::fs::write(self.folder.path().join("data/pg_hba.conf"), format!("{rule}\n")).unwrap();
        self.restart();
    }

    /// Gives the server a copy of a file, which only it can read.
    pub(crate) fn keep_file(&self, file: &Path) -> PathBuf {
        let copy = self.folder.path().join(file.file_name().unwrap());
        std::fs::copy(file, &copy).unwrap();
        std::fs::set_permissions(&copy, std::fs::Permissions::from_mode(0o600)).unwrap();
        let owner = self.folder.path().metadata().unwrap().uid();
        std::os::unix::fs::chown(&copy, Some(owner), None).unwrap();
        copy
    }

    /// Runs SQL, and gives its rows unadorned.
    pub(crate) fn query(&self, sql: &str) -> String {
        Process::spawn(self.command("psql").args(["-XAtc", sql, &self.url]))
            .wait()
            .exits(0)
            .stdout
            .trim()
            .to_owned()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}
