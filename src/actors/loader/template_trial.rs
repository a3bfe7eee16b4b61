//! Both ends of the child process in which a chat template has its [`Trial`].

use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Output, Stdio};

use rustix::process::{self, DumpableBehavior, Resource, Rlimit, Signal};

use crate::api::{Code, Error};
use crate::host;
use crate::text::{Trial, Verdict};

/// The hidden subcommand that calls [`run`].
pub const COMMAND: &str = "try-template";
/// Published templates take milliseconds. Unlike a deadline, this does not count the time spent
/// waiting on a busy machine.
const CPU_SECONDS: u64 = 2;
const ADDRESS_SPACE_MIB: u64 = 512;

/// Blocks until the child ends, so the thread that its parent-death signal follows outlasts it.
pub(super) fn judge(trial: &Trial) -> Result<Verdict, Error> {
    let output = run_child(trial).map_err(|error| {
        let message = format!(
            "A process to try the chat template cannot be started: {error}. Free some memory or \
             raise the limit on tasks, and send the request again."
        );
        Error::new(Code::Interrupted, message)
    })?;
    Ok(match output.status.success() {
        true => Verdict::Survived,
        false => Verdict::Died(cause_of(&output)),
    })
}

fn run_child(trial: &Trial) -> io::Result<Output> {
    let input = serde_json::to_vec(trial)?;
    // Through /proc, so that an upgrade on disk cannot mix versions. A group of its own keeps Ctrl-C
    // from it, and a backtrace would use up its time.
    let mut command = Command::new("/proc/self/exe");
    host::systemd::withhold_from(&mut command);
    let mut child = command
        .arg0("pilotlight")
        .arg(COMMAND)
        .env("RUST_BACKTRACE", "0")
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // This fails only if the child has ended, and then its status says why.
        let _ = stdin.write_all(&input);
    }
    child.wait_with_output()
}

/// Rust aborts both on a stack overflow and when memory runs out, so only its words tell them apart.
fn cause_of(Output { status, stderr, .. }: &Output) -> String {
    let words = String::from_utf8_lossy(stderr);
    if words.contains("stack overflow") {
        "it overflows the stack".into()
    } else if words.contains("memory allocation") {
        format!("it needs more than {ADDRESS_SPACE_MIB} MiB of memory")
    } else if status.signal() == Some(Signal::XCPU.as_raw()) {
        format!("it takes more than {CPU_SECONDS} seconds of CPU time")
    } else {
        let last_words = Vec::from_iter(words.split_whitespace().take(40)).join(" ");
        let ending = format!("{status} {last_words}");
        format!("the process that tried it ended ({})", ending.trim_end())
    }
}

/// The child's side: limits itself, and runs the trial that is on standard input.
pub fn run() -> io::Result<()> {
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // A crash here is an answer, and should leave no core dump at every start.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // The soft limit sends SIGXCPU, which names the cause. The hard one cannot be ignored.
    lower(Resource::Cpu, CPU_SECONDS, CPU_SECONDS + 1)?;
    lower(
        Resource::As,
        ADDRESS_SPACE_MIB << 20,
        ADDRESS_SPACE_MIB << 20,
    )?;
    // The workers report what this system cannot enforce.
    host::confine(&host::Needs::default(), &[]);
    let trial: Trial = serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    trial.run()
}

/// Keeps an inherited limit that is lower still, since only root may raise one.
fn lower(resource: Resource, soft: u64, hard: u64) -> io::Result<()> {
    let inherited = process::getrlimit(resource);
    let least = |old: Option<u64>, new: u64| Some(old.map_or(new, |old| old.min(new)));
    let limit = Rlimit {
        current: least(inherited.current, soft),
        maximum: least(inherited.maximum, hard),
    };
    Ok(process::setrlimit(resource, limit)?)
}
