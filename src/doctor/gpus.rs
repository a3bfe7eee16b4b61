//! Each GPU, and why it is or is not used.

use super::Patient;
use crate::actors::discovery::{self, Known};
use crate::api::{Bytes, DeviceState, Finding, Level, Status, Subject::Gpu as GPU};
use crate::host::{self, PciCard, Vendor};
use crate::policy::{Member, Roster, Standing};

/// Also gives the memory of the cards that can be used, as far as it is not the host's.
pub async fn examine(patient: &Patient) -> (Vec<Finding>, u64) {
    let devices = &patient.config.devices;
    let bus = tokio::task::spawn_blocking(host::displays).await;
    let has_driver =
        |card: &PciCard| [Vendor::NVIDIA, Vendor::AMD, Vendor::INTEL].contains(&card.vendor);
    let (bus, others): (Vec<_>, Vec<_>) = bus.unwrap_or_default().into_iter().partition(has_driver);
    let (mut findings, bytes) = match patient.status() {
        _ if devices.cpu_only() => {
            let mut findings =
                vec![GPU.ok("None is looked for, since devices.use names only the CPU.")];
            findings.extend(bus.iter().map(|card| {
                let (maker, address) = (card.vendor.name(), &card.address);
                GPU.note(format!(
                    "The {maker} card at {address} is left out by devices.use."
                ))
            }));
            (findings, 0)
        }
        Some(status) => judge_running(status),
        None => {
            let (alive, _) = tokio::sync::oneshot::channel();
            let known = Known {
                hurried: true,
                ..Known::default()
            };
            let found = discovery::find(&patient.config, known, alive).await;
            let (mut findings, bytes) = judge(&found.roster);
            findings.extend(found.file_trouble.map(|trouble| GPU.note(trouble)));
            (findings, bytes)
        }
    };
    if findings.is_empty() {
        findings.push(GPU.ok("No GPU is in sight, so the CPU computes."));
    }
    findings.extend(others.iter().map(|card| {
        let (maker, address) = (card.vendor.name(), &card.address);
        GPU.note(format!(
            "The display device at {address} ({maker}) is not used: it is no GPU of NVIDIA's, AMD's or Intel's."
        ))
    }));
    (findings, bytes)
}

fn judge(roster: &Roster) -> (Vec<Finding>, u64) {
    let (mut findings, mut bytes) = (Vec::new(), 0);
    for Member {
        id,
        name,
        pci,
        standing,
        reserve,
        own_memory,
        ..
    } in &roster.gpus
    {
        let card = format!("{id} ({})", label(name, pci));
        findings.push(match standing {
            Standing::Usable(found) if roster.untimed.contains(found) => GPU.ok(format!(
                "{card} will be used if it proves faster than the CPU when a daemon starts."
            )),
            Standing::Usable(found) => {
                bytes += own_memory.unwrap_or(found.memory).saturating_sub(*reserve);
                GPU.ok(format!("{card} can be used, with {}.", Bytes(found.memory)))
            }
            Standing::Unusable { reason, missed } => {
                GPU.finding(level(*missed), format!("{card} is unavailable: {reason}."))
            }
            Standing::Unwanted(reason) => GPU.note(format!("{card} is left out: {reason}.")),
            Standing::Spare(reason) => GPU.note(format!("{card} is left out: {reason}.")),
        });
    }
    let notes = roster.notes.iter().chain(&roster.hidden);
    findings.extend(notes.map(|note| GPU.note(note)));
    (findings, bytes)
}

/// A daemon has searched already, and another search would wake a sleeping card.
fn judge_running(status: &Status) -> (Vec<Finding>, u64) {
    if status.notes.iter().any(|note| note == Status::SEARCHING) {
        return (vec![GPU.note(Status::SEARCHING)], 0);
    }
    let (mut findings, mut bytes) = (Vec::new(), 0);
    for device in status.devices.iter().filter(|device| device.id.is_gpu()) {
        let card = format!("{} ({})", device.id, label(&device.name, &device.pci));
        let (what, works) = match device.state {
            DeviceState::Starting => ("is starting", true),
            DeviceState::Ready => ("is in use", true),
            DeviceState::Asleep => ("is asleep until it is needed", true),
            DeviceState::Restarting => ("was lost", false),
            DeviceState::Unavailable => ("is unavailable", false),
        };
        bytes += device
            .memory
            .filter(|_| works)
            .map_or(0, |it| it.total.saturating_sub(it.shared));
        let own = format!("{} ", device.id);
        let missed = !works && status.reasons.iter().any(|it| it.starts_with(&own));
        findings.push(match &device.reason {
            Some(reason) => GPU.finding(level(missed), format!("{card} {what}: {reason}.")),
            None => GPU.ok(format!("{card} {what}.")),
        });
    }
    findings.extend(status.left_out.iter().map(|sentence| GPU.note(sentence)));
    (findings, bytes)
}

fn label(name: &str, pci: &Option<String>) -> String {
    pci.as_ref()
        .map_or_else(|| name.to_owned(), |pci| format!("{name} at {pci}"))
}

fn level(missed: bool) -> Level {
    if missed { Level::Problem } else { Level::Note }
}

#[cfg(test)]
mod tests {
    use pilotlight_kernels::vulkan;

    use super::*;
    use crate::doctor::assert_findings;
    use crate::host::Bar;
    use crate::policy::{Findings, SearchError};

    fn card(slot: &str, (vendor, model): (Vendor, u32), driver: &str) -> PciCard {
        PciCard {
            address: format!("0000:{slot}.0"),
            vendor,
            model,
            driver: Some(driver.into()),
            ..PciCard::default()
        }
    }

    #[track_caller]
    fn assert_judged(found: &Findings, wanted: &[(Level, &str)]) {
        let (findings, bytes) = judge(&Roster::new(&Default::default(), found, &[]));
        assert_findings(&findings, wanted);
        assert_eq!(bytes, 0);
    }

    #[test]
    fn a_card_without_its_driver_is_a_problem_and_one_given_away_is_not() {
        let rtx = (Vendor::NVIDIA, 0x2204);
        let found = Findings {
            bus: vec![
                card("01:00", rtx, "nouveau"),
                card("02:00", rtx, "vfio-pci"),
            ],
            ..Findings::default()
        };
        let wanted = [
            (Level::Problem, "install NVIDIA's driver"),
            (Level::Note, "virtual machine"),
        ];
        assert_judged(&found, &wanted);
    }

    #[test]
    fn no_loader_no_driver_and_no_render_group_are_problems_but_for_an_integrated_gpu() {
        let render = Bar::Mode {
            group: "render".into(),
            admits_group: true,
        };
        for (error, bar, words) in [
            (
                Some(vulkan::Error::NoLoader),
                None,
                "apt install libvulkan1",
            ),
            (
                Some(vulkan::Error::NoDriver),
                None,
                "apt install mesa-vulkan-drivers",
            ),
            (None, None, "no installed Vulkan driver lists it"),
            (None, Some(render), "usermod -aG render"),
            (None, Some(Bar::Sandbox), "DeviceAllow=char-drm"),
        ] {
            let mut found = Findings::default();
            if let Some(error) = error {
                found.vulkan.cards = Err(SearchError::Driver(error.into()));
            }
            found.bus = vec![
                card("00:02", (Vendor::INTEL, 0x46d1), "i915"),
                card("03:00", (Vendor::AMD, 0x73bf), "amdgpu"),
            ];
            for card in &mut found.bus {
                card.barred = bar.clone().map(|bar| ("/dev/dri/renderD128".into(), bar));
            }
            assert_judged(&found, &[(Level::Problem, words), (Level::Note, words)]);
        }
    }
}
