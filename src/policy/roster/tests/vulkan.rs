use pilotlight_kernels::vulkan::Traits;

use super::*;

/// In the slot of the CUDA card with the same number.
fn seen(ordinal: u32, kind: Kind, vendor: Vendor) -> Card {
    Card {
        uuid: format!("VK-{ordinal:08x}-1111"),
        bandwidth: 0,
        reach: Reach::Vulkan(Traits {
            kind,
            vendor: vendor.0,
            driver: "driver".into(),
            lacks: None,
        }),
        ..card(ordinal, (0, 0))
    }
}

fn with(cuda: Result<Vec<Card>, cuda::Error>, vulkan: Vec<Card>) -> Findings {
    let mut findings = findings(cuda, &[]);
    findings.vulkan.cards = Ok(vulkan);
    findings
}

fn under(config: &str, findings: &Findings) -> Roster {
    Roster::new(&toml::from_str(config).unwrap(), findings, &[])
}

fn outline(config: &str, findings: &Findings) -> String {
    summary(&under(config, findings)).join(", ")
}

fn twins(capability: (u32, u32)) -> Findings {
    let vulkan = vec![seen(0, Kind::Discrete, Vendor::NVIDIA)];
    with(Ok(vec![card(0, capability)]), vulkan)
}

#[test]
fn a_card_that_both_apis_see_is_used_once_and_through_cuda_unless_only_vulkan_is_named() {
    for (config, expected) in [
        ("", "cuda:0 usable, vulkan:0 spare"),
        ("use = 'gpu'", "cuda:0 usable, vulkan:0 spare"),
        ("use = '01:00.0'", "cuda:0 usable, vulkan:0 spare"),
        ("use = 'cuda:0,vulkan:0'", "cuda:0 usable, vulkan:0 spare"),
        ("use = 'cuda,vulkan'", "cuda:0 usable, vulkan:0 spare"),
        ("use = 'vulkan:0'", "vulkan:0 usable, cuda:0 spare"),
        ("use = 'vulkan'", "cuda:0 spare, vulkan:0 usable"),
        ("exclude = 'cuda:0'", "cuda:0 unwanted, vulkan:0 spare"),
        ("exclude = '01:00.0'", "cuda:0 unwanted, vulkan:0 spare"),
    ] {
        assert_eq!(outline(config, &twins((8, 6))), expected, "{config}");
    }
}

#[test]
fn vulkan_has_the_card_that_cuda_cannot_run() {
    let taken_over = "cuda:0 unusable, vulkan:0 usable";
    assert_eq!(outline("", &twins((5, 2))), taken_over);
    assert_eq!(
        outline("use = '01:00.0'", &twins((5, 2))),
        "vulkan:0 usable, cuda:0 unwanted"
    );
    for exclusion in ["exclude = 'cuda:0'", "exclude = 'GPU-00000000-0000'"] {
        assert_eq!(
            outline(exclusion, &twins((5, 2))),
            "cuda:0 unwanted, vulkan:0 spare"
        );
    }

    let mut found = twins((8, 6));
    found.cuda.failing = vec![card(0, (8, 6)).uuid];
    assert_eq!(outline("", &found), "cuda:0 usable, vulkan:0 usable");

    found.cuda.cards = Err(SearchError::Driver(cuda::Error::NoDriver.into()));
    found.bus = vec![on_bus(1, 0x2204, Some("nouveau"))];
    assert_eq!(outline("", &found), taken_over);
    assert!(under("", &found).incomplete);
    found.proven = vec![proven(0)];
    assert_eq!(outline("", &found), "cuda:0 missed, vulkan:0 usable");
}

#[test]
fn a_card_that_is_hidden_from_cuda_is_not_taken_through_vulkan() {
    let mut found = twins((8, 6));
    (found.cuda.cards, found.cuda.mask) = (Ok(Vec::new()), Some(String::new()));
    assert_eq!(outline("", &found), "vulkan:0 spare");
    assert_eq!(outline("use = 'vulkan:0'", &found), "vulkan:0 usable");
}

#[test]
fn cards_of_both_apis_are_used_together_unless_one_api_is_named() {
    let found = with(
        Ok(vec![card(0, (8, 6))]),
        vec![seen(1, Kind::Discrete, Vendor::AMD)],
    );
    assert_eq!(outline("", &found), "cuda:0 usable, vulkan:1 usable");
    assert_eq!(
        outline("use = 'cuda'", &found),
        "cuda:0 usable, vulkan:1 unwanted"
    );
    let absent = under("use = 'cuda:3'", &found).gpus.remove(0);
    assert!(
        format!("{absent:?}").contains("This machine has vulkan:1"),
        "{absent:?}"
    );
}

#[test]
fn software_is_used_only_by_name() {
    let found = with(
        Ok(Vec::new()),
        vec![seen(0, Kind::Software, Vendor(0x10005))],
    );
    assert_eq!(outline("", &found), "vulkan:0 spare");
    assert_eq!(
        outline("use = 'vulkan'", &found),
        "vulkan:0 spare, vulkan:1 missed"
    );
    assert_eq!(outline("use = 'vulkan:0'", &found), "vulkan:0 usable");
}

#[test]
fn an_integrated_gpu_is_timed_and_used_only_if_it_is_faster_or_named() {
    let card = seen(0, Kind::Integrated, Vendor::INTEL);
    let mut found = with(Ok(Vec::new()), vec![card.clone()]);
    assert_eq!(under("", &found).untimed, std::slice::from_ref(&card));
    for config in ["use = 'vulkan:0'", "exclude = 'vulkan:0'", "use = 'cuda'"] {
        assert_eq!(under(config, &found).untimed, [], "{config}");
    }
    for (speed, expected) in [
        (Ok(1.6), "vulkan:0 usable"),
        (Ok(1.05), "vulkan:0 spare"),
        (Err("it crashed".into()), "vulkan:0 spare"),
    ] {
        found.vulkan.speeds.insert(card.uuid.clone(), speed);
        assert_eq!(outline("", &found), expected);
        assert_eq!(outline("use = 'vulkan:0'", &found), "vulkan:0 usable");
    }
}

#[test]
fn a_card_that_vulkan_has_had_is_missed_unless_cuda_has_it_or_all_are_hidden() {
    let mut found = with(Ok(Vec::new()), Vec::new());
    found.proven = vec![ProvenCard {
        api: Api::Vulkan,
        uuid: "VK-00000000".into(),
        ..proven(0)
    }];
    assert_eq!(outline("", &found), "vulkan:0 missed");
    assert!(under("", &found).incomplete);
    found.vulkan.hiding = Hiding::All;
    assert_eq!(outline("", &found), "");
    found.vulkan.hiding = Hiding::None;
    found.cuda.cards = Ok(vec![card(0, (8, 6))]);
    assert_eq!(outline("", &found), "cuda:0 usable");
}
