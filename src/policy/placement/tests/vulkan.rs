//! Machines with Vulkan cards: four Radeons, and integrated GPUs.

use pilotlight_kernels::gpu::{self, Kind, Reach};
use pilotlight_kernels::vulkan::Traits;

use super::*;

const MISTRAL_7B: Llama = Llama {
    layers: 32,
    trained: 32_768,
    ..SOLAR
};
const LLAMA31_70B: Llama = Llama {
    layers: 80,
    width: 8192,
    neurons: 28_672,
    ..LLAMA31_8B
};

/// MiB as amdgpu has them, less the 256 that RADV makes a heap of their own without resizable BAR,
/// and compute units.
const RX_6900_XT: (u64, u32) = (16_368 - 256, 80);
const RX_6800: (u64, u32) = (16_368 - 256, 60);
const RX_6700_XT: (u64, u32) = (12_272 - 256, 40);

fn vulkan(ordinal: u32, kind: Kind, (mib, units): (u64, u32)) -> Gpu {
    let card = gpu::Card {
        ordinal,
        name: "card".into(),
        uuid: String::new(),
        pci: String::new(),
        memory: mib * MIB,
        bandwidth: 0,
        multiprocessors: units,
        reach: Reach::Vulkan(Traits {
            kind,
            vendor: 0x1002,
            driver: String::new(),
            lacks: None,
        }),
    };
    Gpu {
        id: DeviceId::Vulkan(ordinal),
        room: Ok(Room {
            free: card.memory - 32 * MIB,
            total: card.memory,
            bandwidth: Room::bandwidth_of(&card),
            reserve: 0,
            layers: None,
            own_memory: (kind != Kind::Discrete).then_some(0),
        }),
        name: card.name,
    }
}

fn with(gpus: Vec<Gpu>, host_gib: u64) -> Machine {
    Machine {
        gpus,
        host_memory: host_gib * GIB,
        ..machine(&[])
    }
}

/// A mining board: the host has far less memory than the cards.
fn four_radeons() -> Machine {
    let cards = (0..).zip([RX_6800, RX_6700_XT, RX_6900_XT, RX_6800]);
    with(
        cards
            .map(|(n, card)| vulkan(n, Kind::Discrete, card))
            .collect(),
        16,
    )
}

#[test]
fn mistral_7b_takes_the_6900_alone_or_shares_two_6800s_that_are_named() {
    let model = Model::new(MISTRAL_7B, Q6_K, None);
    // The published file has 5.94 GB.
    assert!((Sizes::of(&model.program).weights as f64 / 1e9 - 5.94).abs() < 0.02);
    let placement = shown(&model, &four_radeons());
    assert_eq!(
        (&*layers(&placement), placement.context.tokens),
        ("vulkan:2=32", 16_384)
    );

    let mut two = with(
        [0, 1].map(|n| vulkan(n, Kind::Discrete, RX_6800)).into(),
        16,
    );
    two.arrangement.spread = true;
    assert_eq!(layers(&shown(&model, &two)), "vulkan:0=16,vulkan:1=16");
}

#[test]
fn a_70b_model_takes_the_three_larger_radeons_and_the_6700_only_if_it_must() {
    let machine = four_radeons();
    for (mix, gigabytes, expected) in [
        (Q4_K_M, 42.52, "vulkan:0,vulkan:3,vulkan:2"),
        (Q5_K_M, 49.95, "vulkan:1,vulkan:0,vulkan:3,vulkan:2"),
    ] {
        let model = Model::new(LLAMA31_70B, mix, None);
        // The size of the published file.
        assert!((Sizes::of(&model.program).weights as f64 / 1e9 - gigabytes).abs() < 0.1);
        let placement = shown(&model, &machine);
        assert_eq!(
            (&*order(&placement), placement.context.tokens),
            (expected, 16_384)
        );
        assert_eq!(placement.plan.shape.max_tokens, 512);
        for faster in [0, 2, 3].map(DeviceId::Vulkan) {
            assert!(placement.holds(faster) > 14 * GIB);
        }
        // The host could not stand in, and a request would wait for a card that is lost.
        assert!(!placement.plan.cpu_stands_in);
    }
}

fn integrated(ordinal: u32, gib: u64) -> Gpu {
    vulkan(ordinal, Kind::Integrated, (gib << 10, 12))
}

/// What the plan needs of the machine's one memory.
fn taken(placement: &Placement) -> u64 {
    let shared = placement.holds(DeviceId::Vulkan(0));
    let host = placement.layout.devices.last().unwrap();
    let state = if shared > 0 { host.attention_state } else { 0 };
    shared + state + host.weights + host.scratch
}

#[test]
fn an_integrated_gpus_memory_is_not_counted_twice() {
    let model = Model::new(LLAMA31_8B, Q8_0, None);
    let mini_pc = |host_gib| with(vec![integrated(0, 12)], host_gib);
    assert_eq!(layers(&shown(&model, &mini_pc(15))), "vulkan:0=32");
    for host_gib in 9..15 {
        assert!(taken(&model.on(&mini_pc(host_gib))) <= host_gib * GIB);
    }
    let split = model.on(&with(vec![integrated(0, 5)], 15));
    assert!(order(&split) == "cpu,vulkan:0" && !split.warn_in_replies);
    // With 12 GiB of its own the card would take it.
    let refusal = place(&model.subject(), &mini_pc(7))
        .unwrap_err()
        .to_string();
    assert!(refusal.contains("7.0 GiB is available"), "{refusal}");
}

#[test]
fn memory_that_the_firmware_has_set_aside_is_not_the_hosts() {
    let (model, mut machine) = (
        Model::new(LLAMA31_8B, Q8_0, None),
        with(vec![integrated(0, 18)], 4),
    );
    room(&mut machine, 0).own_memory = Some(16 * GIB);
    assert_eq!(layers(&model.on(&machine)), "vulkan:0=32");
}

#[test]
fn an_integrated_gpu_gets_only_what_the_other_cards_cannot_hold() {
    let small = |ordinal| vulkan(ordinal, Kind::Discrete, (6144, 32));
    let model = Model::new(LLAMA31_8B, Q8_0, None);
    let two = with(vec![small(0), small(1), integrated(2, 30)], 60);
    assert_eq!(order(&model.on(&two)), "vulkan:0,vulkan:1");

    let placement = model.on(&with(vec![small(0), integrated(1, 30)], 60));
    assert_eq!(order(&placement), "vulkan:1,vulkan:0");
    assert!(placement.layers_on(DeviceId::Vulkan(0)) > 16);
}

#[test]
fn an_idle_model_on_an_integrated_gpu_gives_the_host_its_memory_back() {
    let model = Model::new(LLAMA31_8B, Q4_K_M, Some(2048));
    let first = model.on(&with(vec![integrated(0, 12)], 8));
    let mut machine = with(vec![integrated(0, 12)], 8);
    let held = first.holds(DeviceId::Vulkan(0));
    machine.host_memory -= held;
    room(&mut machine, 0).free -= held;
    let among = |idle| {
        let placement = &first;
        place_among(&model.subject(), &machine, &[Neighbour { placement, idle }])
    };
    let (second, leaving) = among(true).unwrap();
    assert_eq!((&*layers(&second), &*leaving), ("vulkan:0=32", &[0][..]));
    assert!(among(false).is_err());
}
