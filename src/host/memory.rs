//! How much memory there is, and how much a model could have.
//!
//! A server that has been up for a day has next to no free memory: caches hold it, and give it
//! back on demand. What counts is what the kernel would hand over without swapping.

use super::cgroup::{self, Group, Version};
use super::mounts;
use super::root::Root;

/// Bytes. Both are `u64::MAX` where the system tells nothing at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub total: u64,
    /// Free memory and reclaimable caches, which include the pages of mapped model files.
    pub available: u64,
}

impl Memory {
    /// The smaller of the machine's figures and those of each enclosing cgroup.
    pub fn read() -> Self {
        Self::read_from(&Root::system(), installed())
    }

    fn read_from(root: &Root, installed: u64) -> Self {
        cgroup::enclosing(root, "memory")
            .iter()
            .filter_map(|group| of_group(root, group))
            .fold(of_machine(root, installed), |outer, inner| Self {
                total: outer.total.min(inner.total),
                available: outer.available.min(inner.available),
            })
    }
}

/// The machine's memory by system call, for sandboxes that hide `/proc/meminfo`.
fn installed() -> u64 {
    let info = rustix::system::sysinfo();
    #[allow(
        clippy::useless_conversion,
        reason = "`totalram` has the width of a C long"
    )]
    let bytes = u64::from(info.totalram).saturating_mul(info.mem_unit.into());
    if bytes == 0 { u64::MAX } else { bytes }
}

fn of_machine(root: &Root, installed: u64) -> Memory {
    let meminfo = root.text("/proc/meminfo").unwrap_or_default();
    let bytes = |key| Some(field(&meminfo, key, 1)?.saturating_mul(1024));
    let total = bytes("MemTotal:").unwrap_or(installed);
    let available = bytes("MemAvailable:").unwrap_or(total);
    Memory {
        total,
        available: available.saturating_add(spare_arc(root)).min(total),
    }
}

/// What ZFS would give up: its cache is not page cache, so `MemAvailable` counts it as used.
fn spare_arc(root: &Root) -> u64 {
    // In an LXC container `meminfo` describes the container, to which the cache is not charged.
    let describes_container = mounts::read(root).iter().any(|mount| {
        mount.file_system == "fuse.lxcfs" && mount.point.as_os_str() == "/proc/meminfo"
    });
    if describes_container {
        return 0;
    }
    let stats = root
        .text("/proc/spl/kstat/zfs/arcstats")
        .unwrap_or_default();
    // Each line has a name, a type code and a value.
    let bytes = |key| field(&stats, key, 2).unwrap_or(0);
    bytes("size").saturating_sub(bytes("c_min"))
}

/// `None` for a group without a limit.
fn of_group(root: &Root, group: &Group) -> Option<Memory> {
    let number = |file| root.number(group.folder.join(file));
    let stat = root
        .text(group.folder.join("memory.stat"))
        .unwrap_or_default();
    let counter = |key| field(&stat, key, 1);
    // The two file lists leave out shared memory and locked pages, which `file` and `cache` count
    // and which cannot be dropped.
    let (limits, usage, active, inactive, slab) = match group.version {
        Version::V1 => (
            // The second covers parents that a container cannot see.
            [
                number("memory.limit_in_bytes"),
                counter("hierarchical_memory_limit"),
            ],
            number("memory.usage_in_bytes"),
            counter("total_active_file"),
            counter("total_inactive_file"),
            None,
        ),
        Version::V2 => (
            // Above `memory.high` the kernel evicts the weights as fast as they are read.
            [number("memory.max"), number("memory.high")],
            number("memory.current"),
            counter("active_file"),
            counter("inactive_file"),
            counter("slab_reclaimable"),
        ),
    };
    let total = limits.into_iter().flatten().min()?;
    let held = match (usage, active, inactive) {
        (Some(usage), Some(active), Some(inactive)) => usage
            .saturating_sub(active)
            .saturating_sub(inactive)
            .saturating_sub(slab.unwrap_or(0)),
        // Usage that cannot be broken down may be all cache.
        _ => 0,
    };
    Some(Memory {
        total,
        available: total.saturating_sub(held),
    })
}

/// The number in `column` of the line whose first word is `key`.
fn field(table: &str, key: &str, column: usize) -> Option<u64> {
    let line = table
        .lines()
        .find(|line| line.split_whitespace().next() == Some(key))?;
    line.split_whitespace().nth(column)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::root::FakeRoot;

    const GIB: u64 = 1 << 30;
    const INSTALLED_GIB: u64 = 256;

    fn machine(total_gib: u64, available_gib: u64) -> FakeRoot {
        let (total, available) = (total_gib << 20, available_gib << 20);
        FakeRoot::empty().with(
            "/proc/meminfo",
            format!("MemTotal:  {total} kB\nMemFree:  1024 kB\nMemAvailable:  {available} kB"),
        )
    }

    fn gib(count: u64) -> String {
        (count * GIB).to_string()
    }

    fn table(rows: &[(&str, u64)]) -> String {
        let line = |&(key, count): &(&str, u64)| format!("{key} {}\n", gib(count));
        rows.iter().map(line).collect()
    }

    /// A 32 GiB container, used to its limit, on a large and idle machine.
    fn full_container(stat: &[(&str, u64)]) -> FakeRoot {
        machine(128, 100)
            .in_v2_group("/")
            .with("/sys/fs/cgroup/memory.max", gib(32))
            .with("/sys/fs/cgroup/memory.high", "max")
            .with("/sys/fs/cgroup/memory.current", gib(32))
            .with("/sys/fs/cgroup/memory.stat", table(stat))
    }

    fn with_arc(machine: FakeRoot, size: u64, minimum: u64) -> FakeRoot {
        let rows = [("data_size 4", 1), ("c_min 4", minimum), ("size 4", size)];
        machine.with("/proc/spl/kstat/zfs/arcstats", table(&rows))
    }

    #[track_caller]
    fn check(machine: &FakeRoot, total_gib: u64, available_gib: u64) {
        let expected = Memory {
            total: total_gib * GIB,
            available: available_gib * GIB,
        };
        let found = Memory::read_from(&machine.root, INSTALLED_GIB * GIB);
        assert_eq!(found, expected);
    }

    #[test]
    fn a_container_full_of_page_cache_has_room() {
        let stat = [
            ("anon", 1),
            ("file", 30),
            ("inactive_file", 10),
            ("active_file", 20),
            ("slab_reclaimable", 1),
        ];
        check(&full_container(&stat), 32, 31);
    }

    #[test]
    fn a_container_full_of_shared_memory_has_none() {
        let stat = [
            ("file", 31),
            ("shmem", 30),
            ("inactive_file", 1),
            ("active_file", 0),
        ];
        check(&full_container(&stat), 32, 1);
    }

    #[test]
    fn the_zfs_cache_above_its_minimum_is_available() {
        check(&with_arc(machine(32, 1), 29, 2), 32, 28);
        check(&with_arc(machine(32, 1), 1, 2), 32, 1);
    }

    #[test]
    fn the_zfs_cache_does_not_lift_a_containers_limit() {
        let docker = full_container(&[("inactive_file", 1), ("active_file", 1)]);
        check(&with_arc(docker, 20, 2), 32, 2);

        let lxc = machine(32, 2).with(
            "/proc/self/mountinfo",
            "90 80 0:40 /proc/meminfo /proc/meminfo rw master:9 - fuse.lxcfs lxcfs rw,allow_other",
        );
        check(&with_arc(lxc, 20, 2), 32, 2);
    }

    #[test]
    fn a_shortage_on_the_machine_binds_a_roomy_container() {
        let container = machine(16, 3)
            .in_v2_group("/")
            .with("/sys/fs/cgroup/memory.max", gib(32));
        check(&container, 16, 3);
    }

    #[test]
    fn neighbours_use_up_a_parents_limit() {
        let service = machine(64, 60)
            .in_v2_group("/home/app")
            .with("/sys/fs/cgroup/home/app/memory.max", gib(12))
            .with("/sys/fs/cgroup/home/app/memory.high", gib(8))
            .with("/sys/fs/cgroup/home/memory.max", gib(16))
            .with("/sys/fs/cgroup/home/memory.current", gib(15))
            .with(
                "/sys/fs/cgroup/home/memory.stat",
                table(&[("inactive_file", 1), ("active_file", 1)]),
            );
        check(&service, 8, 3);
    }

    #[test]
    fn v1_counts_the_cache_of_children_and_the_limit_of_hidden_parents() {
        let stat = table(&[
            ("inactive_file", 0),
            ("active_file", 0),
            ("hierarchical_memory_limit", 32),
            ("total_inactive_file", 9),
            ("total_active_file", 20),
        ]);
        let unlimited = "9223372036854771712";
        let container = machine(128, 100)
            .in_v1_group("/")
            .with("/sys/fs/cgroup/memory/memory.limit_in_bytes", unlimited)
            .with("/sys/fs/cgroup/memory/memory.usage_in_bytes", gib(32))
            .with("/sys/fs/cgroup/memory/memory.stat", stat);
        check(&container, 32, 29);
    }

    #[test]
    fn unreadable_files_never_look_like_a_shortage() {
        check(&FakeRoot::empty(), INSTALLED_GIB, INSTALLED_GIB);
        check(&full_container(&[]), 32, 32);
    }
}
