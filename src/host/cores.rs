//! How many compute threads to run.
//!
//! Two threads on one core share its vector units, and threads beyond a CPU quota are frozen in
//! turn while the others spin at a barrier. So more threads than this only slow a step down.

use rustix::thread::{CpuSet, sched_getaffinity};

use super::cgroup::{self, Group, Version};
use super::root::Root;
use super::topology::{self, Topology};

/// A matrix of a usual model has 64 to 128 panels, and each thread needs a few so that they end
/// together. Answers are bound by memory well before that.
const MOST_THREADS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cores {
    /// At least 1.
    pub threads: usize,
    /// With more than this, threads would share a core or a quota.
    pub ceiling: usize,
    /// What set the number, such as `8 physical cores` or `a cgroup quota of 1.5 CPUs`.
    pub reason: String,
}

impl Cores {
    /// The useful physical cores in the calling thread's affinity mask, capped by the cgroup CPU quota.
    pub fn read() -> Self {
        Self::read_from(&Root::system(), &allowed_cpus())
    }

    fn read_from(root: &Root, allowed: &[usize]) -> Self {
        let topology = Topology::read(root, allowed);
        let cores = (topology.fast + topology.efficient).max(1);
        let threads = cores.min(MOST_THREADS);
        let quota = tightest_quota(root).unwrap_or(f64::INFINITY);
        let ceiling = (cores + topology.slow).min(quota as usize).max(1);
        if quota < threads as f64 {
            let shown = (quota * 100.0).floor() / 100.0;
            let unit = if shown == 1.0 { "CPU" } else { "CPUs" };
            return Self {
                threads: ceiling,
                ceiling,
                reason: format!("a cgroup quota of {shown} {unit}"),
            };
        }
        let masked = topology::online_cpus(root).is_some_and(|online| allowed.len() < online);
        let place = if masked { " in the affinity mask" } else { "" };
        let mut reason = format!("{}{place}", describe(&topology));
        if topology.nodes > 1 {
            reason += &format!(" over {} NUMA nodes", topology.nodes);
        }
        if cores > MOST_THREADS {
            reason +=
                &format!(", of which more than {MOST_THREADS} would mostly wait for each other");
        } else if topology.slow > 0 {
            reason += &format!(", and {} more that are too slow to help", topology.slow);
        }
        Self {
            threads,
            ceiling,
            reason,
        }
    }
}

fn describe(topology: &Topology) -> String {
    match (topology.fast, topology.efficient) {
        (fast @ 1.., efficient @ 1..) => {
            format!("{fast} performance and {efficient} efficiency cores")
        }
        (fast, efficient) if fast + efficient <= 1 => "1 physical core".into(),
        (fast, efficient) => format!("{} physical cores", fast + efficient),
    }
}

fn allowed_cpus() -> Vec<usize> {
    match sched_getaffinity(None) {
        Ok(mask) => (0..CpuSet::MAX_CPU)
            .filter(|&cpu| mask.is_set(cpu))
            .collect(),
        // A sandbox forbids the call, or the kernel's mask is wider than `CpuSet`.
        Err(_) => (0..std::thread::available_parallelism().map_or(1, usize::from)).collect(),
    }
}

fn tightest_quota(root: &Root) -> Option<f64> {
    cgroup::enclosing(root, "cpu")
        .iter()
        .filter_map(|group| quota(root, group))
        .min_by(f64::total_cmp)
}

/// A group's quota in CPUs: the time it may run in each period, over the period.
fn quota(root: &Root, group: &Group) -> Option<f64> {
    let (time, period): (u64, u64) = match group.version {
        Version::V1 => (
            root.number(group.folder.join("cpu.cfs_quota_us"))?,
            root.number(group.folder.join("cpu.cfs_period_us"))?,
        ),
        Version::V2 => {
            let text = root.text(group.folder.join("cpu.max"))?;
            let (time, period) = text.trim().split_once(' ')?;
            (time.parse().ok()?, period.parse().ok()?)
        }
    };
    (period > 0).then(|| time as f64 / period as f64)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::host::root::FakeRoot;

    const ALL: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

    /// CPU `n` and CPU `n + 4` share a core.
    fn four_cores() -> FakeRoot {
        let machine = FakeRoot::empty().with("/sys/devices/system/cpu/online", "0-7");
        ALL.iter().fold(machine, |machine, cpu| {
            machine.with(
                &format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"),
                format!("{},{}", cpu % 4, cpu % 4 + 4),
            )
        })
    }

    fn with_quota(cpu_max: &str) -> FakeRoot {
        four_cores()
            .in_v2_group("/")
            .with("/sys/fs/cgroup/cpu.max", cpu_max)
    }

    #[track_caller]
    fn check(machine: &FakeRoot, allowed: &[usize], threads: usize, reason: &str) {
        let cores = Cores::read_from(&machine.root, allowed);
        assert_eq!((cores.threads, cores.reason.as_str()), (threads, reason));
    }

    #[test]
    fn sibling_cpus_count_once() {
        check(&four_cores(), &ALL, 4, "4 physical cores");
    }

    #[test]
    fn an_affinity_mask_leaves_only_its_cores() {
        let machine = four_cores();
        check(&machine, &[2], 1, "1 physical core in the affinity mask");
        check(&machine, &[2, 6], 1, "1 physical core in the affinity mask");
        check(
            &machine,
            &[2, 7],
            2,
            "2 physical cores in the affinity mask",
        );
    }

    #[test]
    fn the_real_affinity_mask_is_obeyed() {
        let pinned = std::thread::spawn(|| {
            let mut mask = CpuSet::new();
            mask.set(allowed_cpus()[0]);
            rustix::thread::sched_setaffinity(None, &mask).expect("a narrower mask");
            Cores::read().threads
        });
        assert_eq!(pinned.join().expect("no panic"), 1);
    }

    #[test]
    fn a_quota_is_rounded_down_but_never_to_nothing() {
        for (cpu_max, threads, reason) in [
            ("100000 100000", 1, "a cgroup quota of 1 CPU"),
            ("125000 50000", 2, "a cgroup quota of 2.5 CPUs"),
            ("20000 100000", 1, "a cgroup quota of 0.2 CPUs"),
        ] {
            check(&with_quota(cpu_max), &ALL, threads, reason);
        }
    }

    #[test]
    fn a_wide_absent_or_garbled_quota_changes_nothing() {
        for cpu_max in ["600000 100000", "max 100000", "0 0", ""] {
            check(&with_quota(cpu_max), &ALL, 4, "4 physical cores");
        }
    }

    #[test]
    fn a_quota_on_a_parent_binds_in_v2() {
        let machine = four_cores()
            .in_v2_group("/home.slice/pilotlight.service")
            .with("/sys/fs/cgroup/home.slice/cpu.max", "100000 100000")
            .with(
                "/sys/fs/cgroup/home.slice/pilotlight.service/cpu.max",
                "300000 100000",
            );
        check(&machine, &ALL, 1, "a cgroup quota of 1 CPU");
    }

    #[test]
    fn a_quota_on_a_parent_binds_in_v1() {
        let machine = four_cores()
            .in_v1_group("/lxc/app")
            .with("/sys/fs/cgroup/cpu/lxc/cpu.cfs_quota_us", "50000")
            .with("/sys/fs/cgroup/cpu/lxc/cpu.cfs_period_us", "50000")
            .with("/sys/fs/cgroup/cpu/lxc/app/cpu.cfs_quota_us", "-1")
            .with("/sys/fs/cgroup/cpu/lxc/app/cpu.cfs_period_us", "100000");
        check(&machine, &ALL, 1, "a cgroup quota of 1 CPU");
    }

    fn with_each(machine: FakeRoot, cpus: Range<usize>, file: &str, text: &str) -> FakeRoot {
        cpus.fold(machine, |machine, cpu| {
            machine.with(&format!("/sys/devices/system/cpu/cpu{cpu}/{file}"), text)
        })
    }

    #[test]
    fn ninety_virtual_cpus_in_four_nodes_get_a_bounded_number() {
        let lists = ["0-22", "23-45", "46-67", "68-89"].into_iter().enumerate();
        let machine = FakeRoot::empty().with("/sys/devices/system/node/online", "0-3");
        let machine = lists.fold(machine, |machine, (node, list)| {
            machine.with(
                &format!("/sys/devices/system/node/node{node}/cpulist"),
                list,
            )
        });
        let all: Vec<_> = (0..90).collect();
        let reason = "90 physical cores over 4 NUMA nodes, of which more than 32 would mostly \
                      wait for each other";
        check(&machine, &all, 32, reason);
        assert_eq!(Cores::read_from(&machine.root, &all).ceiling, 90);
        check(&machine, &all[23..46], 23, "23 physical cores");

        let machine = (machine.in_v2_group("/")).with("/sys/fs/cgroup/cpu.max", "4000000 100000");
        check(&machine, &all, 32, reason);
        assert_eq!(Cores::read_from(&machine.root, &all).ceiling, 40);
    }

    #[test]
    fn efficiency_cores_count_unless_they_lack_the_shared_cache() {
        let machine = FakeRoot::empty().with("/sys/devices/cpu_atom/cpus", "2-11\n");
        let machine = with_each(machine, 0..10, "cache/index3/level", "3");
        let reason = "2 performance and 8 efficiency cores, and 2 more that are too slow to help";
        check(&machine, &(0..12).collect::<Vec<_>>(), 10, reason);
    }

    #[test]
    fn the_little_cores_of_an_arm_board_count_only_if_they_are_all_that_is_allowed() {
        let machine = with_each(FakeRoot::empty(), 0..4, "cpu_capacity", "414\n");
        let machine = with_each(machine, 4..8, "cpu_capacity", "1024\n");
        check(
            &machine,
            &ALL,
            4,
            "4 physical cores, and 4 more that are too slow to help",
        );
        check(&machine, &ALL[..4], 4, "4 physical cores");
    }

    #[test]
    fn without_a_topology_each_cpu_is_a_core() {
        check(&FakeRoot::empty(), &[0, 1, 2], 3, "3 physical cores");
    }
}
