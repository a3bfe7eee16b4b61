//! What the kernel tells about another process.

use super::root::Root;

/// How often the threads of `pid` have waited for a page from disk. `None` once it is gone.
///
/// While this rises, a worker that finishes nothing is reading its weights and has not hung.
pub fn major_faults(pid: u32) -> Option<u64> {
    read_from(&Root::system(), pid)
}

fn read_from(root: &Root, pid: u32) -> Option<u64> {
    /// Field numbers, as in proc_pid_stat(5).
    const STATE: usize = 3;
    const MAJOR_FAULTS: usize = 12;

    let stat = root.text(format!("/proc/{pid}/stat"))?;
    // The field before the state is the command in brackets, which may itself hold any character.
    let (_, fields) = stat.rsplit_once(')')?;
    let count = fields.split_whitespace().nth(MAJOR_FAULTS - STATE)?;
    count.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::root::FakeRoot;

    #[test]
    fn an_awkward_command_does_not_shift_the_fields() {
        let stat = "42 (a) b (c) S 1 42 42 0 -1 4194560 900 901 77 78 5 6";
        let machine = FakeRoot::empty().with("/proc/42/stat", stat);
        assert_eq!(read_from(&machine.root, 42), Some(77));
        assert_eq!(read_from(&machine.root, 43), None);
    }
}
