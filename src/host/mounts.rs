//! The mount table of this process.

use std::path::PathBuf;

use super::root::Root;

/// One line of `/proc/self/mountinfo`.
pub struct Mount {
    /// The folder of the file system that shows at `point`.
    pub subtree: PathBuf,
    pub point: PathBuf,
    pub file_system: String,
    /// The file system's own options, with commas between. A v1 cgroup lists its controllers here.
    pub options: String,
}

/// The mounts, oldest first.
pub fn read(root: &Root) -> Vec<Mount> {
    let table = root.text("/proc/self/mountinfo").unwrap_or_default();
    table.lines().filter_map(parse).collect()
}

/// `ID PARENT DEVICE SUBTREE POINT OPTIONS [TAG...] - FILE_SYSTEM SOURCE OPTIONS`
fn parse(line: &str) -> Option<Mount> {
    let (place, kind) = line.split_once(" - ")?;
    let mut place = place.split(' ');
    let mut kind = kind.split(' ');
    Some(Mount {
        subtree: unescape(place.nth(3)?),
        point: unescape(place.next()?),
        file_system: kind.next()?.to_owned(),
        options: kind.nth(1)?.to_owned(),
    })
}

/// The kernel writes four characters of a path in octal. systemd's unit names have backslashes.
fn unescape(path: &str) -> PathBuf {
    path.replace(r"\040", " ")
        .replace(r"\011", "\t")
        .replace(r"\012", "\n")
        .replace(r"\134", r"\")
        .into()
}
