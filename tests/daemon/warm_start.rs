//! Reused prefixes outlast the daemon, and nothing that happens to their files does harm.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::commands::finish;
use crate::conversations::with_thinking;
use crate::families;
use crate::harness::{BINARY, Daemon, Home, wait_for};
use crate::tiny::{Tiny, words};

const DAY: Duration = Duration::from_secs(86_400);

/// A model and a state folder, which outlast their daemons.
pub struct Machine(pub Home);

impl Machine {
    pub fn new(model: &Tiny) -> Self {
        let home = Home::new();
        home.write("tiny.gguf", model.bytes());
        Self(home)
    }

    pub fn boot(&self, arguments: &[&str]) -> Daemon {
        let state = self.0.path("state");
        let arguments = [&["--state-dir", state.to_str().unwrap()], arguments].concat();
        Daemon::start(Home::new(), &self.0.path("tiny.gguf"), &arguments)
    }

    /// One life of a daemon, which ends with a clean stop. Gives the last answer, and the log.
    pub fn live(&self, arguments: &[&str], requests: &[&Value]) -> (Value, String) {
        let mut daemon = self.boot(arguments);
        let mut answers = Vec::from_iter(requests.iter().map(|it| daemon.ask((*it).clone())));
        assert!(daemon.stop(Signal::TERM).success());
        (answers.pop().unwrap(), daemon.log())
    }

    /// The text from a daemon that has no saved state.
    fn cold(&self, request: &Value) -> Value {
        let done = Daemon::start(Home::new(), &self.0.path("tiny.gguf"), &[]).ask(request.clone());
        assert_eq!(cached(&done), 0);
        done["text"].clone()
    }

    pub fn files(&self, ending: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.0.path("state/warm"))
            .into_iter()
            .flatten();
        let mut paths = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
        paths.retain(|path| path.to_string_lossy().ends_with(ending));
        paths.sort();
        paths
    }

    fn inodes(&self) -> BTreeMap<PathBuf, u64> {
        let inode = |path: PathBuf| (path.clone(), path.metadata().unwrap().ino());
        self.files("").into_iter().map(inode).collect()
    }

    fn age(&self, by: Duration) {
        for record in self.files(".prefix") {
            let file = File::open(record).unwrap();
            let changed = file.metadata().unwrap().modified().unwrap();
            file.set_modified(changed - by).unwrap();
        }
    }
}

#[track_caller]
pub fn cached(done: &Value) -> u64 {
    let count = done["usage"]["cached"].as_u64();
    count.unwrap_or_else(|| panic!("{done}"))
}

/// A token a byte: 880 that stay, and then the time.
fn command(time: &str, words: &str) -> Value {
    let system = format!("{}Time:{time}", "light.hall;".repeat(80));
    json!({"system": system, "prompt": words, "max_tokens": 12, "ignore_eos": true, "seed": 1})
}

pub fn raw(seed: u64, tokens: usize) -> Value {
    json!({"raw": words(seed, tokens), "max_tokens": 8, "ignore_eos": true, "seed": 1})
}

#[test]
fn the_first_command_after_a_restart_is_cached_and_has_the_same_bytes() {
    for model in [Tiny::babbling(), families::sliding(), families::recurrent()] {
        let machine = Machine::new(&with_thinking(model));
        machine.live(
            &[],
            &[&command("12:30", "On"), &command("12:30", "Lock up")],
        );
        let saved = machine.inodes();
        for (time, least) in [("12:30", 890), ("07:15", 790)] {
            let request = command(time, "Is it cold?");
            let (done, _) = machine.live(&[], &[&request]);
            assert!(cached(&done) >= least, "{done}");
            assert_eq!(done["text"], machine.cold(&request));
        }
        // Another time of day is no reason to write.
        machine.live(&[], &[&command("08:00", "A"), &command("08:01", "B")]);
        assert_eq!(machine.inodes(), saved);

        let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
        assert_eq!(mode(&machine.0.path("state/warm")), 0o700);
        assert!(saved.keys().all(|path| mode(path) == 0o600));
    }
}

#[test]
fn prefixes_that_start_alike_share_their_pages_on_disk_and_all_come_back() {
    for model in [Tiny::babbling(), families::sliding(), families::recurrent()] {
        let machine = Machine::new(&model);
        let [one, other] = [1, 2].map(|seed| {
            let mut request = raw(0, 0);
            request["raw"] = json!([words(0, 400), words(seed, 200)].concat());
            request
        });
        machine.live(&[], &[&one, &one]);
        let first = machine.files(".state").len();
        machine.live(&[], &[&other, &other]);
        assert!(machine.files(".state").len() < 2 * first);

        let daemon = machine.boot(&[]);
        for request in [one, other] {
            let done = daemon.ask(request.clone());
            assert_eq!(
                (cached(&done), &done["text"]),
                (599, &machine.cold(&request))
            );
        }
    }
}

#[test]
fn what_is_said_in_a_chat_leaves_no_trace_on_disk() {
    for model in [Tiny::babbling(), families::sliding(), families::recurrent()] {
        let [one, other] = ["My PIN is 1234. ", "Nothing to hide!"].map(|secret| {
            let machine = Machine::new(&model);
            let mut turn = command("12:30", &secret.repeat(20));
            turn["session"] = "private".into();
            let (done, _) = machine.live(&[], &[&turn, &turn, &turn]);
            assert!(cached(&done) > 1500, "{done}");
            let pieces = machine.files(".state").into_iter();
            Vec::from_iter(pieces.map(|path| fs::read(path).unwrap()))
        });
        assert!(one.len() > 880 / 32 && one == other);
    }
}

#[test]
fn nothing_is_written_for_a_prompt_used_once_or_by_a_command_or_when_it_is_off() {
    let machine = Machine::new(&Tiny::babbling());
    machine.live(
        &[],
        &[&raw(0, 600), &raw(1, 600), &raw(2, 100), &raw(2, 100)],
    );
    assert!(!machine.0.path("state/warm").exists());

    // A command's own daemon would have pruned this copy, had it looked.
    machine.live(&[], &[&raw(0, 600), &raw(0, 600)]);
    machine.age(40 * DAY);
    let saved = machine.inodes();
    let mut ask = machine.0.command(BINARY);
    ask.args([
        "ask",
        "-m",
        "tiny.gguf",
        "--state-dir",
        "state",
        "--max-tokens",
        "2",
        "Hi",
    ]);
    assert_eq!(finish(&mut ask).0, 0);
    assert_eq!(machine.inodes(), saved);

    machine.live(&[], &[&raw(1, 600), &raw(1, 600)]);
    let off = ["--set", "cache.disk=0"];
    assert_eq!(cached(&machine.live(&off, &[&raw(1, 600)]).0), 0);
    machine.live(&off, &[&raw(3, 600), &raw(3, 600)]);
    assert_eq!(
        machine.files(".state").len() + machine.files(".prefix").len(),
        0
    );
}

#[test]
fn a_damaged_copy_is_dropped_with_a_log_line_and_saved_again() {
    let (machine, request) = (Machine::new(&families::recurrent()), raw(0, 300));
    let cold = machine.live(&[], &[&request, &request]).0["text"].clone();
    type Harm = fn(&mut Vec<u8>, Vec<u8>);
    let harms: [(Harm, &str); 6] = [
        (|bytes, _| bytes[100] ^= 1, "checksum is wrong"),
        (|bytes, _| bytes.truncate(200), "checksum is wrong"),
        (|bytes, _| bytes.clear(), "wrong length"),
        (|bytes, _| bytes[6] += 1, "another version"),
        (|bytes, _| bytes.fill(0), "not one of Pilotlight's"),
        (|bytes, another| *bytes = another, "a file"),
    ];
    let check = |cause: &str| {
        let mut daemon = machine.boot(&[]);
        let done = daemon.ask(request.clone());
        assert_eq!((cached(&done), &done["text"]), (0, &cold));
        let is_news = |line: &str| line.contains("was dropped") && line.contains(cause);
        assert!(daemon.log().lines().any(is_news), "no {cause:?}");
        daemon.ask(request.clone());
        daemon.stop(Signal::TERM);
    };
    for ending in [".state", ".prefix"] {
        for (harm, cause) in harms {
            let victim = machine.files(ending).remove(0);
            let mut bytes = fs::read(&victim).unwrap();
            harm(&mut bytes, fs::read(&machine.files(".state")[1]).unwrap());
            fs::write(victim, bytes).unwrap();
            check(cause);
        }
    }
    fs::remove_file(&machine.files(".state")[3]).unwrap();
    check("No such file");
    assert_eq!(cached(&machine.live(&[], &[&request]).0), 299);
}

#[test]
fn the_copy_follows_the_contents_of_a_model_and_not_its_name_or_time() {
    let (machine, request) = (Machine::new(&Tiny::babbling()), raw(0, 300));
    machine.live(&[], &[&request, &request]);
    let path = machine.0.write("tiny.gguf", Tiny::babbling().bytes());
    assert_eq!(cached(&machine.live(&[], &[&request]).0), 299);

    let (mut other, time) = (
        Tiny::babbling(),
        path.metadata().unwrap().modified().unwrap(),
    );
    other.tensor("blk.0.attn_v").values[0] += 1.0;
    machine.0.write("tiny.gguf", other.bytes());
    File::open(path).unwrap().set_modified(time).unwrap();
    let (done, log) = machine.live(&[], &[&request]);
    assert_eq!(cached(&done), 0);
    assert!(log.contains("made with other weights"), "{log}");
    assert!(machine.files(".state").is_empty());
}

#[test]
fn a_copy_goes_after_a_month_unused_or_a_day_without_its_model() {
    let (machine, request) = (Machine::new(&Tiny::babbling()), raw(0, 300));
    machine.live(&[], &[&request, &request]);
    machine.age(29 * DAY);
    assert_eq!(cached(&machine.live(&[], &[&request]).0), 299);
    let used = machine.files(".prefix")[0].metadata().unwrap().modified();
    assert!(used.unwrap() > SystemTime::now() - DAY);

    let is_emptied = || {
        let _daemon = machine.boot(&[]);
        wait_for("the sweep", || {
            machine.files(".state").is_empty().then_some(())
        });
    };
    machine.age(31 * DAY);
    is_emptied();

    machine.live(&[], &[&request, &request]);
    assert!(!machine.files(".state").is_empty());
    machine.age(2 * DAY);
    fs::remove_file(machine.0.path("tiny.gguf")).unwrap();
    is_emptied();
}

#[test]
fn the_copy_stays_within_its_cap_and_the_least_recently_used_goes() {
    // Each takes 15 files of 28 KiB, so that two fit.
    let (machine, cap) = (Machine::new(&Tiny::babbling()), ["--set", "cache.disk=1M"]);
    let [first, second, third] = [0, 1, 2].map(|seed| raw(seed, 470));
    for request in [&first, &second, &first, &third] {
        machine.live(&cap, &[request, request]);
        machine.age(DAY);
        let sizes = machine
            .files("")
            .into_iter()
            .map(|it| it.metadata().unwrap().len());
        assert!(sizes.sum::<u64>() <= 1 << 20);
    }
    let daemon = machine.boot(&cap);
    let spared = [first, second, third].map(|request| cached(&daemon.ask(request)) > 400);
    assert_eq!(spared, [true, false, true]);
}

#[test]
fn what_does_not_fit_in_memory_stays_on_disk() {
    let machine = Machine::new(&Tiny::babbling());
    let [older, newer] = [0, 1].map(|seed| raw(seed, 900));
    for request in [&older, &newer] {
        machine.live(&[], &[request, request]);
        machine.age(DAY);
    }
    let (done, log) = machine.live(&["--set", "cache.memory=1M"], &[&newer]);
    assert_eq!(cached(&done), 899);
    assert!(log.contains("stays on disk"), "{log}");
}

#[test]
fn a_folder_that_cannot_be_written_is_a_note() {
    let (machine, request) = (Machine::new(&Tiny::babbling()), raw(0, 300));
    fs::create_dir(machine.0.path("state")).unwrap();
    machine.0.write("state/warm", "in the way");
    let daemon = machine.boot(&[]);
    for _ in 0..2 {
        daemon.ask(request.clone());
    }
    let has_note = |status: &Value| status["notes"].to_string().contains("cannot be saved");
    let status = wait_for("the note", || Some(daemon.status()).filter(has_note));
    assert_eq!(status["state"], "ok");
    assert_eq!(cached(&daemon.ask(request)), 299);
}

#[test]
fn a_reload_applies_cache_disk_at_once_and_clears_its_note() {
    let (machine, request) = (Machine::new(&Tiny::babbling()), raw(0, 1500));
    let state = format!("state_dir = {:?}", machine.0.path("state"));
    let with_cap = |cap: &str| format!("{state}\ncache.disk = '{cap}'");
    let daemon = Daemon::configured(&Tiny::babbling(), &with_cap("1M"), &[]);
    let (worker, notes) = (daemon.worker(), || daemon.status()["notes"].to_string());
    for _ in 0..2 {
        daemon.ask(request.clone());
    }
    wait_for("the note", || notes().find("larger than cache.disk"));

    daemon.reload(&with_cap("4M"));
    assert!(!notes().contains("cache.disk"));
    assert_eq!(cached(&daemon.ask(request)), 1499);
    wait_for("the copy", || machine.files(".prefix").pop());
    daemon.reload(&with_cap("0"));
    wait_for("its removal", || {
        machine.files(".state").is_empty().then_some(())
    });
    assert_eq!(daemon.worker(), worker);
}

#[test]
fn a_prompt_that_was_just_reused_outlasts_a_fresh_engine() {
    let (daemon, request) = (Daemon::configured(&Tiny::babbling(), "", &[]), raw(0, 300));
    for _ in 0..2 {
        daemon.ask(request.clone());
    }
    daemon.reload("cache.memory = '64 MiB'");
    assert_eq!(cached(&daemon.ask(request)), 299);
}

#[test]
fn files_that_are_deleted_under_a_running_daemon_are_written_again() {
    let (machine, request) = (Machine::new(&Tiny::babbling()), raw(0, 300));
    machine.live(&[], &[&request, &request]);
    for ending in ["", ".state"] {
        let mut daemon = machine.boot(&[]);
        wait_for("the restore", || daemon.log().find("restored from disk"));
        for path in machine.files(ending) {
            fs::remove_file(path).unwrap();
        }
        daemon.ask(request.clone());
        daemon.stop(Signal::TERM);
        assert_eq!(cached(&machine.live(&[], &[&request]).0), 299);
    }
}

#[test]
fn a_second_daemon_leaves_the_folder_to_the_first_and_says_so() {
    let (machine, request) = (Machine::new(&Tiny::babbling()), raw(0, 300));
    machine.live(&[], &[&request, &request]);
    let first = machine.boot(&[]);
    assert_eq!(cached(&first.ask(request.clone())), 299);
    let second = machine.boot(&[]);
    assert_eq!(cached(&second.ask(request)), 0);
    let notes = second.status()["notes"].to_string();
    assert!(notes.contains("its own state_dir"), "{notes}");
}

#[test]
fn killing_the_daemon_while_it_writes_harms_nothing() {
    let (machine, kept, torn) = (Machine::new(&Tiny::babbling()), raw(0, 300), raw(1, 3000));
    machine.live(&[], &[&kept, &kept]);
    let before = machine.files(".state").len();

    // Writing takes milliseconds, so a kill may come too late. Then it is tried again.
    let text = wait_for("a kill in mid-write", || {
        let records = machine.files(".prefix");
        let mut daemon = machine.boot(&[]);
        let [_, done] = [(); 2].map(|()| daemon.ask(torn.clone()));
        let deadline = SystemTime::now() + crate::harness::PATIENCE;
        while machine.files(".state").len() <= before {
            assert!(SystemTime::now() < deadline);
        }
        daemon.stop(Signal::KILL);
        let finished = machine
            .files(".prefix")
            .into_iter()
            .find(|it| !records.contains(it));
        let Some(finished) = finished else {
            return Some(done["text"].clone());
        };
        fs::remove_file(finished).unwrap();
        machine.live(&[], &[&kept]);
        None
    });

    let (done, log) = machine.live(&[], &[&kept]);
    assert_eq!(cached(&done), 299);
    assert!(!log.contains("dropped"), "{log}");
    assert_eq!(machine.files(".state").len(), before);
    assert!(machine.files(".new").is_empty());
    assert_eq!(machine.live(&[], &[&torn]).0["text"], text);
}
