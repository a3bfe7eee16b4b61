//! A container with the package installed, a Hub on its loopback, and two ordinary users.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::hub::Hub;
use crate::run::{ANSWER, CHECKOUT, outcome, output, package};
use crate::tiny::Tiny;

/// Only ends a test that would otherwise hang.
const PATIENCE: Duration = Duration::from_secs(180);
pub const CONFIG: &str = "/etc/pilotlight/pilotlight.toml";
/// Tests freeze workers, and share the cores.
pub const SETTINGS: &str = "model = '/srv/tiny.gguf'\ncpu.threads = 1\nworker.patience = 170\n";
pub const ASK: &str = "pilotlight ask --temperature 0";

pub struct Machine {
    boot: Child,
    init: String,
    pub hub: Hub,
    _scratch: TempDir,
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(100));
    }
}

impl Machine {
    /// Without the package. The Hub has the model that the shipped config names.
    pub fn bare() -> Self {
        let tree =
            env::var("PILOTLIGHT_TEST_DEBIAN").expect("the folder from `tests/setup systemd`");
        let scratch = tempfile::tempdir().unwrap();
        let mut boot = Command::new(format!("{CHECKOUT}/tests/package/boot"));
        boot.arg(tree).arg(scratch.path());
        let console = tempfile::NamedTempFile::new().unwrap();
        boot.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut boot = boot.stderr(console.reopen().unwrap()).spawn().unwrap();
        let Some(Ok(init)) = BufReader::new(boot.stdout.take().unwrap()).lines().next() else {
            boot.wait().unwrap();
            panic!("{}", fs::read_to_string(console).unwrap());
        };

        let network = File::open(format!("/proc/{init}/ns/net")).unwrap();
        let hub = thread::spawn(move || {
            move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            Hub::serving([("Qwen3.5-4B-Q4_K_M.gguf", Tiny::reciting(ANSWER).bytes())])
        });
        let machine = Self {
            boot,
            init,
            hub: hub.join().unwrap(),
            _scratch: scratch,
        };
        machine.hub.state().repo = Some("unsloth/Qwen3.5-4B-GGUF");
        // A card of the host's would show on the container's PCI bus.
        let url = &machine.hub.url;
        let variables = format!(
            "Environment=HF_ENDPOINT={url} CUDA_VISIBLE_DEVICES= VK_LOADER_DRIVERS_DISABLE=*"
        );
        machine.drop_in("base", &variables);
        machine.write("/srv/tiny.gguf", Tiny::reciting(ANSWER).bytes());
        machine.run("useradd -m member && useradd -m outsider");
        machine
    }

    /// With the package, and these settings beside [`SETTINGS`].
    pub fn serving(settings: &str) -> Self {
        let machine = Self::bare();
        machine.install_with(settings);
        machine
    }

    pub fn install_with(&self, settings: &str) {
        self.write(CONFIG, format!("{SETTINGS}{settings}"));
        self.install(1);
        self.run("usermod -aG pilotlight member");
    }

    /// What dpkg says.
    pub fn install(&self, revision: usize) -> String {
        fs::copy(package(revision), self.path("/root/new.deb")).unwrap();
        self.run("dpkg --force-confold --install /root/new.deb && rm /root/new.deb")
    }

    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init).into()
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let folder = Path::new(path).parent().unwrap().display();
        self.run(&format!("mkdir -p {folder} && touch {path}"));
        fs::write(self.path(path), contents).unwrap();
    }

    /// Adds lines to the unit's `[Service]`, from its next start on.
    pub fn drop_in(&self, name: &str, lines: &str) {
        let path = format!("/etc/systemd/system/pilotlight.service.d/{name}.conf");
        self.write(&path, format!("[Service]\n{lines}\n"));
        self.run("systemctl daemon-reload");
    }

    fn shell(&self, user: &str, line: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--all", "--target", &self.init, "/usr/bin/env", "-i"]);
        command.args([
            "PATH=/usr/sbin:/usr/bin:/sbin:/bin",
            "CUDA_VISIBLE_DEVICES=",
            "VK_LOADER_DRIVERS_DISABLE=*",
        ]);
        // Whichever process pulls, it asks no other Hub.
        command.arg(format!("HF_ENDPOINT={}", self.hub.url));
        command.args([
            "timeout",
            &PATIENCE.as_secs().to_string(),
            "runuser",
            "-u",
            user,
        ]);
        command.args(["--", "sh", "-c", &format!("umask 022; {line}")]);
        command
    }

    /// The output of a command of root's that must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.run_as("root", line)
    }

    #[track_caller]
    pub fn run_as(&self, user: &str, line: &str) -> String {
        output(&mut self.shell(user, line))
    }

    /// All that a command says, which must fail.
    #[track_caller]
    pub fn fail_as(&self, user: &str, line: &str) -> String {
        let (succeeded, said, notes) = outcome(&mut self.shell(user, line));
        assert!(!succeeded, "`{line}` succeeded:\n{said}\n{notes}");
        said + &notes
    }

    #[track_caller]
    pub fn assert_answers(&self) {
        assert_eq!(self.run_as("member", &format!("{ASK} Hello")), ANSWER);
    }

    /// As systemd has it for the service.
    pub fn property(&self, name: &str) -> String {
        self.run(&format!(
            "systemctl show --value -p {name} pilotlight.service"
        ))
    }

    #[track_caller]
    pub fn wait_for_property(&self, name: &str, start: &str) {
        wait_until(&format!("{name}={start}"), || {
            self.property(name).starts_with(start)
        });
    }

    /// Waits for an entry of the service's that has this field, and gives it.
    #[track_caller]
    pub fn journal_entry(&self, field: &str) -> Value {
        let query = format!("journalctl -q -o json -n 1 _SYSTEMD_UNIT=pilotlight.service {field}");
        wait_until(field, || !self.run(&query).is_empty());
        serde_json::from_str(&self.run(&query)).unwrap()
    }

    /// Sends a request as root.
    pub fn begin(&self, request: Value) -> Reply {
        let mut stream = UnixStream::connect(self.path("/run/pilotlight/pilotlight.sock")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        writeln!(stream, "{request}").unwrap();
        Reply(stream)
    }

    pub fn status(&self) -> Value {
        self.begin(json!({"op": "status"})).end()
    }

    /// Starts an answer that cannot go on until its worker is thawed or replaced. Gives the
    /// worker's process id too.
    pub fn stalled_answer(&self) -> (Reply, u64) {
        self.assert_answers();
        let worker = self.status()["devices"][0]["pid"].as_u64().unwrap();
        self.run(&format!("kill -STOP {worker}"));
        let reply = self.begin(json!({"prompt": "Go on", "temperature": 0}));
        wait_until("the answer to start", || self.status()["running"] == 1);
        (reply, worker)
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if thread::panicking() {
            let mut journal = self.shell("root", "journalctl -n 60 -u 'pilotlight*'");
            eprintln!("The journal:\n{}", outcome(&mut journal).1);
        }
        // This closes its standard input first.
        let _ = self.boot.wait();
    }
}

pub struct Reply(UnixStream);

impl Reply {
    pub fn end(self) -> Value {
        let line = BufReader::new(self.0).lines().next();
        serde_json::from_str(&line.expect("the daemon hung up").unwrap()).unwrap()
    }

    /// Checks that the answer is whole, and gives the number of workers that it outlived.
    #[track_caller]
    pub fn recoveries(self) -> u64 {
        let done = self.end();
        assert!(done["text"] == ANSWER && done["finish"] == "stop", "{done}");
        done["recoveries"].as_u64().unwrap()
    }
}
