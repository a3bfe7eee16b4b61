//! The kinds of core that some CPUs belong to.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use super::root::Root;

/// A core with less than this share of the fastest one's capacity holds up the end of each job for
/// longer than it saves. Arm's little cores have 0.35 to 0.52.
const LEAST_CAPACITY: f64 = 0.55;

/// Counts of physical cores.
#[derive(Default)]
pub struct Topology {
    pub fast: usize,
    /// Intel's efficiency cores, which pull their weight since threads take work as they finish.
    pub efficient: usize,
    /// Arm's little cores, and Intel's low-power ones, which lack the shared cache.
    pub slow: usize,
    /// The NUMA nodes that they are in.
    pub nodes: usize,
}

impl Topology {
    pub fn read(root: &Root, cpus: &[usize]) -> Self {
        let file = |cpu: usize, name: &str| format!("/sys/devices/system/cpu/cpu{cpu}/{name}");
        let capacity = |cpu: usize| root.number(file(cpu, "cpu_capacity")).unwrap_or(0);
        let has_cache = |cpu: usize| root.text(file(cpu, "cache/index3/level")).is_some();
        let best: u64 = cpus.iter().copied().map(capacity).max().unwrap_or(0);
        let any_has_cache = cpus.iter().copied().any(has_cache);
        let atoms = list(root, "/sys/devices/cpu_atom/cpus").unwrap_or_default();

        let (mut topology, mut seen) = (Self::default(), HashSet::new());
        for &cpu in cpus {
            // The CPUs of one core all give the same list of siblings. `core_id` would not do: it
            // repeats across sockets, and across clusters on Arm.
            let core = root.text(file(cpu, "topology/thread_siblings_list"));
            if !seen.insert(core.ok_or(cpu)) {
                continue;
            }
            let is_little = (capacity(cpu) as f64) < LEAST_CAPACITY * best as f64;
            *match contains(&atoms, cpu) {
                true if any_has_cache && !has_cache(cpu) => &mut topology.slow,
                true => &mut topology.efficient,
                false if is_little => &mut topology.slow,
                false => &mut topology.fast,
            } += 1;
        }

        let nodes = list(root, "/sys/devices/system/node/online").unwrap_or_default();
        let own = |node| {
            list(
                root,
                &format!("/sys/devices/system/node/node{node}/cpulist"),
            )
        };
        let nodes = nodes.into_iter().flatten().filter_map(own);
        topology.nodes = nodes
            .filter(|own| cpus.iter().any(|cpu| contains(own, *cpu)))
            .count();
        topology
    }
}

pub fn online_cpus(root: &Root) -> Option<usize> {
    let ranges = list(root, "/sys/devices/system/cpu/online")?;
    Some(ranges.into_iter().map(Iterator::count).sum())
}

/// Reads a list such as `0-3,8`.
fn list(root: &Root, path: &str) -> Option<Vec<RangeInclusive<usize>>> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    root.text(path)?.trim().split(',').map(range).collect()
}

fn contains(list: &[RangeInclusive<usize>], cpu: usize) -> bool {
    list.iter().any(|range| range.contains(&cpu))
}
