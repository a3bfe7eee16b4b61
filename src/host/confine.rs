//! A process giving up, for good, the network and the right to write files.

use std::collections::BTreeMap;
use std::env;
use std::error::Error;
use std::path::PathBuf;

use landlock::{
    ABI, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus, path_beneath_rules,
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use serde::{Deserialize, Serialize};

/// The first that covers truncation. Later ones add `ioctl`, which a driver lives on.
const LANDLOCK: ABI = ABI::V3;
/// With this bit, a call of x86-64 is the same call under another number.
const X32: i64 = 0x4000_0000;

/// What is kept, beside the files that are open already.
#[derive(Default, Serialize, Deserialize)]
pub struct Needs {
    /// A GPU's driver needs Unix sockets and its devices.
    pub driver: bool,
    pub writable: Vec<PathBuf>,
}

/// Call it before any thread starts, since Landlock binds only the caller and those that it starts.
/// Does all that the system allows, and says what it did not. The caches are folders that stay
/// writable, and are made if they are not there.
pub fn confine(needs: &Needs, caches: &[PathBuf]) -> Vec<String> {
    let files = give_up_writing(needs, caches).map_err(|why| format!("writing files ({why})"));
    let network = give_up_network(needs).map_err(|why| format!("the network (seccomp: {why})"));
    [files, network]
        .into_iter()
        .filter_map(Result::err)
        .collect()
}

fn give_up_writing(needs: &Needs, caches: &[PathBuf]) -> Result<(), Box<dyn Error>> {
    let (mut existing, mut folders) = (Vec::new(), needs.writable.clone());
    if needs.driver {
        // It names its threads in /proc/self. A rule on that folder alone would lapse when the kernel
        // drops it from its cache.
        existing.extend(["/dev", "/proc"]);
        folders.push("/dev/shm".into());
    }
    for cache in caches {
        // A rule needs a folder that exists. Without one the driver compiles at each start.
        let _ = std::fs::create_dir_all(cache);
        folders.push(cache.clone());
    }
    let all = AccessFs::from_write(LANDLOCK);
    let status = Ruleset::default()
        .handle_access(all)?
        .create()?
        .add_rules(path_beneath_rules(
            existing,
            AccessFs::WriteFile | AccessFs::Truncate,
        ))?
        .add_rules(path_beneath_rules(folders, all))?
        .restrict_self()?;
    match status.ruleset {
        RulesetStatus::FullyEnforced => Ok(()),
        RulesetStatus::PartiallyEnforced => Err("before Linux 6.2, they can be truncated".into()),
        RulesetStatus::NotEnforced => Err("that takes Linux 5.13 with Landlock on".into()),
    }
}

fn give_up_network(needs: &Needs) -> Result<(), Box<dyn Error>> {
    let mut sockets = Vec::new();
    if needs.driver {
        let unix = libc::AF_UNIX as u64;
        let other = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Ne, unix)?;
        sockets.push(SeccompRule::new(vec![other])?);
    }
    // A call with no rules is always refused. A ring could open a socket unseen.
    let mut refused = BTreeMap::from([
        (libc::SYS_socket, sockets),
        (libc::SYS_io_uring_setup, Vec::new()),
    ]);
    if cfg!(target_arch = "x86_64") {
        let twins = Vec::from_iter(refused.keys().map(|call| (call | X32, Vec::new())));
        refused.extend(twins);
    }
    let refusal = SeccompAction::Errno(libc::EACCES as u32);
    let machine = env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(refused, SeccompAction::Allow, refusal, machine)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::{self, ErrorKind, Write};
    use std::net::{TcpListener, UdpSocket};
    use std::os::unix::net::UnixDatagram;

    use super::*;

    /// Both mechanisms bind a thread, so the other tests go free.
    fn confined(needs: Needs, caches: &[PathBuf], check: impl FnOnce() + Send) {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                assert_eq!(confine(&needs, caches), [""; 0]);
                check();
            });
        });
    }

    #[track_caller]
    fn assert_denied<T>(outcome: io::Result<T>) {
        let kind = outcome.err().map(|error| error.kind());
        assert_eq!(kind, Some(ErrorKind::PermissionDenied));
    }

    fn assert_no_network() {
        assert_denied(TcpListener::bind("127.0.0.1:0"));
        assert_denied(UdpSocket::bind("[::1]:0"));
        // SAFETY: the kernel checks the pointer.
        unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, 0) };
        assert_eq!(
            io::Error::last_os_error().raw_os_error(),
            Some(libc::EACCES)
        );
    }

    #[test]
    fn with_no_needs_only_reading_and_open_files_are_left() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("old");
        let mut open = File::create(&path).unwrap();
        confined(Needs::default(), &[], || {
            assert_no_network();
            assert_denied(UnixDatagram::unbound());
            assert_denied(File::create(folder.path().join("new")));
            assert_denied(File::options().append(true).open(&path));
            assert_denied(fs::remove_file(&path));
            assert_denied(fs::write("/dev/null", "x"));
            open.write_all(b"kept").unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"kept");
        });
    }

    #[test]
    fn a_driver_keeps_its_own_places_and_the_configured_ones() {
        let [allowed, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let needs = Needs {
            driver: true,
            writable: vec![allowed.path().into(), other.path().join("absent")],
        };
        confined(needs, &[other.path().join("cache")], || {
            assert_no_network();
            assert_denied(File::create(other.path().join("new")));
            UnixDatagram::unbound().unwrap();
            fs::write("/dev/null", "x").unwrap();
            fs::write("/proc/thread-self/comm", "cuda-EvtHandlr").unwrap();
            tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
            fs::write(allowed.path().join("new"), "x").unwrap();
            fs::write(other.path().join("cache/new"), "x").unwrap();
        });
    }
}
