//! The back ends under test.

use std::io::Write;
use std::sync::Once;

use pilotlight_kernels::Backend;
use pilotlight_kernels::cpu::{Cpu, KernelSet};
use pilotlight_kernels::gpu::{self, Api, Card, Gpu, HostCpu, Kind};

/// If this is set, the suite checks cards instead of the CPU: all of `cuda` or of `vulkan`, or one
/// such as `vulkan:0`, which may be a software renderer.
pub const CARDS: &str = "PILOTLIGHT_TEST_CARDS";

/// If this is set, the CPU must pick the kernel set that it names, and the suite checks only that.
pub const KERNELS: &str = "PILOTLIGHT_TEST_KERNELS";

pub type Named = (String, Box<dyn Backend>);

pub fn on_cards() -> bool {
    std::env::var_os(CARDS).is_some()
}

pub fn backends() -> Vec<Named> {
    if !on_cards() {
        return cpus(2);
    }
    let wanted = std::env::var(CARDS).unwrap();
    let (api, number) = wanted.split_once(':').unzip();
    let number = number.map(|number| number.parse::<u32>().unwrap());
    let api = match api.unwrap_or(&wanted) {
        "cuda" => Api::Cuda,
        "vulkan" => Api::Vulkan,
        _ => panic!("{CARDS} is {wanted:?}, and must be cuda, vulkan, or one such as vulkan:0"),
    };
    let cards = gpu::discover(api).unwrap_or_else(|error| panic!("{CARDS} is set, and {error}"));
    let (cards, old): (Vec<_>, Vec<_>) = (cards.into_iter())
        .filter(|card| number.map_or(card.kind() != Kind::Software, |it| it == card.ordinal))
        .partition(|card| card.supported().is_ok());
    static NAMED: Once = Once::new();
    NAMED.call_once(|| {
        for card in old {
            writeln!(
                std::io::stderr(),
                "Left out: the {}, which is too old",
                card.name
            )
            .unwrap();
        }
    });
    assert!(!cards.is_empty(), "{CARDS} is set, and there is no card");
    let open = |card: &Card| {
        let gpu = Gpu::open(api, &card.uuid, Box::new(|_| ())).unwrap();
        let gpu = gpu.with_host(HostCpu {
            threads: 2,
            cap: None,
        });
        (gpu.kernels(), Box::new(gpu) as _)
    };
    cards.iter().map(open).collect()
}

pub fn portable() -> Box<dyn Backend> {
    Box::new(Cpu::new(Some(KernelSet::Portable), 1, Box::new(|| ())).unwrap())
}

/// Every kernel set that this machine can run. Those that it cannot are named, past the capture.
pub fn cpus(threads: usize) -> Vec<Named> {
    if let Ok(name) = std::env::var(KERNELS) {
        let cpu = Cpu::new(None, threads, Box::new(|| ())).unwrap();
        assert_eq!(
            cpu.kernels().to_string(),
            name,
            "the set that this CPU picks"
        );
        return vec![(name, Box::new(cpu))];
    }
    static NAMED: Once = Once::new();
    let sets = KernelSet::ALL.iter().copied().rev();
    let cpus = sets.map(|set| (set, Cpu::new(Some(set), threads, Box::new(|| ())).unwrap()));
    let (present, absent): (Vec<_>, Vec<_>) = cpus.partition(|(set, cpu)| cpu.kernels() == *set);
    NAMED.call_once(|| {
        for (set, _) in absent {
            writeln!(
                std::io::stderr(),
                "Left out: the {set} kernels, which this CPU cannot run"
            )
            .unwrap();
        }
    });
    present
        .into_iter()
        .map(|(set, cpu)| (set.to_string(), Box::new(cpu) as _))
        .collect()
}
