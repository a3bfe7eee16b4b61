//! What `run` asks for.

use std::env;

use ash::vk;

/// What a lavapipe device passes for.
pub struct Disguise {
    pub kind: vk::PhysicalDeviceType,
    pub bytes: u64,
    pub bus: u32,
    pub vendor: u32,
}

/// Nothing for `software`, which is left as it is.
pub fn disguise(card: usize) -> Option<Disguise> {
    let cards = env::var("VULKAN_SHIM_CARDS").expect("`run` sets this");
    let fields = Vec::from_iter(cards.split(',').nth(card)?.split(':'));
    let [kind, mib, bus, vendor] = fields[..] else {
        return None;
    };
    Some(Disguise {
        kind: match kind {
            "discrete" => vk::PhysicalDeviceType::DISCRETE_GPU,
            "integrated" => vk::PhysicalDeviceType::INTEGRATED_GPU,
            other => panic!("{other} is no kind of card"),
        },
        bytes: mib.parse::<u64>().expect("MIB is a number") << 20,
        bus: bus.parse().expect("BUS is a number"),
        vendor: u32::from_str_radix(vendor, 16).expect("VENDOR is hexadecimal"),
    })
}

pub fn is_plain() -> bool {
    env::var_os("VULKAN_SHIM_PLAIN").is_some()
}

/// The file is read each time, so a test can change it under a running worker.
pub fn has_fault(card: usize, fault: &str) -> bool {
    let file = env::var("VULKAN_SHIM_FAULTS").map(|folder| format!("{folder}/vulkan-{card}"));
    file.is_ok_and(|file| std::fs::read_to_string(file).is_ok_and(|text| text.trim() == fault))
}

pub fn trace(what: &str) {
    if env::var_os("VULKAN_SHIM_TRACE").is_some() {
        eprintln!("shim: {what}");
    }
}
