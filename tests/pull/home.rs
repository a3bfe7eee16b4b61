//! A user with a library of their own, and the commands that they run.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::Value;
use tempfile::TempDir;

use crate::hub::Hub;

/// Only ends a test that would otherwise hang.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Home {
    pub state: TempDir,
    /// All that commands have for an environment.
    pub variables: Vec<(String, String)>,
    /// Whether commands are given the state folder, and a socket on which nothing answers.
    pub names_places: bool,
}

/// A command that is killed if the test does not wait for it.
pub struct Running(Option<Child>);

pub struct Ended {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Home {
    pub fn new(hub: &Hub) -> Self {
        Self {
            state: tempfile::tempdir().unwrap(),
            variables: vec![("HF_ENDPOINT".into(), hub.url.clone())],
            names_places: true,
        }
    }

    pub fn with(mut self, variable: &str, value: &str) -> Self {
        self.variables.push((variable.into(), value.into()));
        self
    }

    pub fn start(&self, arguments: &[&str]) -> Running {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pilotlight"));
        command.args(arguments).env_clear();
        if self.names_places {
            command.arg("--state-dir").arg(self.state.path());
            command.env("PILOTLIGHT_SOCKET", self.state.path().join("no-daemon"));
        }
        let child = command
            .env("CUDA_VISIBLE_DEVICES", "")
            .env("VK_LOADER_DRIVERS_DISABLE", "*")
            .envs(self.variables.iter().cloned())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        Running(Some(child.unwrap()))
    }

    pub fn run(&self, arguments: &[&str]) -> Ended {
        self.start(arguments).wait()
    }

    pub fn pull(&self, name: &str) -> Ended {
        self.run(&["pull", name])
    }

    /// One field of each model that `list` shows.
    pub fn listed(&self, field: &str) -> Vec<String> {
        let json = self.run(&["list", "--json"]).succeeds().stdout;
        let models: Vec<Value> = serde_json::from_str(&json).unwrap();
        let text = |model: &Value| model[field].as_str().unwrap().to_owned();
        models.iter().map(text).collect()
    }

    /// Asserts that the library holds one model, with these contents.
    #[track_caller]
    pub fn holds(&self, contents: &[u8]) {
        let paths = self.listed("path");
        assert_eq!(paths.len(), 1, "{paths:?}");
        assert!(
            fs::read(&paths[0]).unwrap() == contents,
            "the contents differ"
        );
        assert_eq!(self.files("gguf"), [Path::new(&paths[0])]);
    }

    /// The files with this extension, anywhere in the state folder.
    pub fn files(&self, extension: &str) -> Vec<PathBuf> {
        let mut paths = vec![self.state.path().to_owned()];
        let mut found = Vec::new();
        while let Some(path) = paths.pop() {
            match fs::read_dir(&path) {
                Ok(entries) => paths.extend(entries.flatten().map(|entry| entry.path())),
                Err(_) => found.push(path),
            }
        }
        found.retain(|path| path.extension().is_some_and(|found| found == extension));
        found.sort();
        found
    }

    /// Waits until a download has this many bytes on the disk.
    pub fn wait_for_bytes(&self, bytes: usize) {
        let deadline = Instant::now() + PATIENCE;
        let has_them =
            |path: &PathBuf| path.metadata().is_ok_and(|file| file.len() == bytes as u64);
        while !self.files("gguf").iter().any(has_them) {
            assert!(
                Instant::now() < deadline,
                "no download reached {bytes} bytes"
            );
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Running {
    /// Reads standard error up to `words`. Gives it, to be kept open, and the rest of that line.
    pub fn log_after(&mut self, words: &str) -> (impl BufRead + use<>, String) {
        let mut log = BufReader::new(self.0.as_mut().unwrap().stderr.take().unwrap());
        let mut lines = (&mut log).lines().map(Result::unwrap);
        let rest = lines.find_map(|line| Some(line.split_once(words)?.1.to_owned()));
        (log, rest.unwrap())
    }

    pub fn first_note(&mut self) -> String {
        let stderr = self.0.as_mut().unwrap().stderr.as_mut().unwrap();
        BufReader::new(stderr).lines().next().unwrap().unwrap()
    }

    pub fn kill(mut self) -> Ended {
        self.0.as_mut().unwrap().kill().unwrap();
        self.wait()
    }

    pub fn wait(mut self) -> Ended {
        let output = self.0.take().unwrap().wait_with_output().unwrap();
        Ended {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }
}

impl Ended {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn fails(self) -> Self {
        assert_eq!(
            (self.status, self.stdout.as_str()),
            (Some(1), ""),
            "{}",
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(
            self.stderr.contains(words),
            "no {words:?} in: {}",
            self.stderr
        );
        self
    }
}
