//! Finds the control groups whose limits bind this process.

use std::path::{Component, Path, PathBuf};

use super::mounts::{self, Mount};
use super::root::Root;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1,
    V2,
}

pub struct Group {
    pub version: Version,
    pub folder: PathBuf,
}

/// The process's own group and each visible parent, in the hierarchies that may hold `controller`.
///
/// A machine can mount both versions at once. A controller's files exist in only one of them.
pub fn enclosing(root: &Root, controller: &str) -> Vec<Group> {
    let memberships = root.text("/proc/self/cgroup").unwrap_or_default();
    let mounts = mounts::read(root);
    let mut groups = Vec::new();
    for (version, path) in memberships
        .lines()
        .filter_map(|line| membership(line, controller))
    {
        for mount in &mounts {
            if !shows(mount, version, controller) {
                continue;
            }
            let Some(own) = below(mount, path) else {
                continue;
            };
            groups.extend(own.ancestors().map(|group| Group {
                version,
                folder: mount.point.join(group),
            }));
        }
    }
    groups
}

/// Reads `ID:CONTROLLERS:PATH`. The line for v2 names no controllers.
fn membership<'a>(line: &'a str, controller: &str) -> Option<(Version, &'a Path)> {
    let (_id, rest) = line.split_once(':')?;
    let (controllers, path) = rest.split_once(':')?;
    match controllers {
        "" => Some((Version::V2, Path::new(path))),
        _ if lists(controllers, controller) => Some((Version::V1, Path::new(path))),
        _ => None,
    }
}

fn shows(mount: &Mount, version: Version, controller: &str) -> bool {
    match version {
        Version::V1 => mount.file_system == "cgroup" && lists(&mount.options, controller),
        Version::V2 => mount.file_system == "cgroup2",
    }
}

/// Where `group` lies under the mount point. A container often mounts only its own subtree, and a
/// group outside the process's cgroup namespace has a path that starts with `/..`.
fn below<'a>(mount: &Mount, group: &'a Path) -> Option<&'a Path> {
    let relative = group.strip_prefix(&mount.subtree).ok()?;
    let outside = relative
        .components()
        .any(|part| part == Component::ParentDir);
    (!outside).then_some(relative)
}

fn lists(list: &str, name: &str) -> bool {
    list.split(',').any(|item| item == name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::root::FakeRoot;

    fn folders(machine: &FakeRoot, controller: &str) -> Vec<PathBuf> {
        let groups = enclosing(&machine.root, controller);
        groups.into_iter().map(|group| group.folder).collect()
    }

    #[test]
    fn cpu_is_not_mistaken_for_cpuset() {
        let machine = FakeRoot::empty().in_v1_group("/a:b");
        let expected = ["/sys/fs/cgroup/cpu/a:b", "/sys/fs/cgroup/cpu"];
        assert_eq!(folders(&machine, "cpu"), expected.map(PathBuf::from));
    }

    #[test]
    fn a_container_that_mounts_only_its_subtree_finds_its_groups() {
        let machine = FakeRoot::empty()
            .with("/proc/self/cgroup", r"4:memory:/machine/web\x2d1/app")
            .with(
                "/proc/self/mountinfo",
                r"33 25 0:30 /machine/web\134x2d1 /my\040groups ro - cgroup cgroup rw,memory",
            );
        let expected = ["/my groups/app", "/my groups"];
        assert_eq!(folders(&machine, "memory"), expected.map(PathBuf::from));
    }

    #[test]
    fn a_group_outside_the_namespace_is_not_bound_by_the_visible_ones() {
        let machine = FakeRoot::empty().in_v2_group("/../other");
        assert!(folders(&machine, "memory").is_empty());
    }
}
