//! Each GPU, and why it is or is not used.

use super::Patient;
use crate::actors::discovery;
use crate::api::{Bytes, DeviceState, Finding, Level, Status, Subject::Gpu as GPU};
use crate::config::PciAddress;
use crate::host::{self, PciCard};
use crate::policy::{Member, Roster, Standing};

/// Also gives the memory of the cards that can be used.
pub async fn examine(patient: &Patient) -> (Vec<Finding>, u64) {
    let devices = &patient.config.devices;
    let reading = tokio::task::spawn_blocking(|| (host::nvidia_cards(), host::other_displays()));
    let (bus, others) = reading.await.unwrap_or_default();
    let (mut findings, bytes) = match patient.status() {
        _ if devices.cpu_only() => {
            let mut findings =
                vec![GPU.ok("None is looked for, since devices.use names only the CPU.")];
            findings.extend(bus.iter().map(|card| left_out(card, "devices.use")));
            (findings, 0)
        }
        Some(status) => judge_running(status, &bus),
        None => {
            let (alive, _) = tokio::sync::oneshot::channel();
            let (found, file_trouble) = discovery::find(&patient.config, alive).await;
            let (mut findings, bytes) = judge(&Roster::new(devices, &found, &[]));
            findings.extend(file_trouble.map(|trouble| GPU.note(trouble)));
            (findings, bytes)
        }
    };
    if findings.is_empty() {
        findings.push(GPU.ok("No NVIDIA card is in sight, so the CPU computes."));
    }
    findings.extend(others.iter().map(|(address, maker)| {
        GPU.note(format!(
            "The display device at {address} ({maker}) is not used: Pilotlight computes only on NVIDIA's."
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
        ..
    } in &roster.gpus
    {
        let card = format!("{id} ({})", label(name, pci));
        findings.push(match standing {
            Standing::Usable(found) => {
                bytes += found.memory.saturating_sub(*reserve);
                GPU.ok(format!("{card} can be used, with {}.", Bytes(found.memory)))
            }
            Standing::Unusable { reason, missed } => {
                GPU.finding(level(*missed), format!("{card} is unavailable: {reason}."))
            }
            Standing::Unwanted(reason) => GPU.note(format!("{card} is left out: {reason}.")),
        });
    }
    let notes = roster.notes.iter().chain(&roster.hidden);
    findings.extend(notes.map(|note| GPU.note(note)));
    (findings, bytes)
}

/// A daemon has searched already, and another search would wake a sleeping card.
fn judge_running(status: &Status, bus: &[PciCard]) -> (Vec<Finding>, u64) {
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
        bytes += device.memory.filter(|_| works).map_or(0, |it| it.total);
        let own = format!("{} ", device.id);
        let missed = !works && status.reasons.iter().any(|it| it.starts_with(&own));
        findings.push(match &device.reason {
            Some(reason) => GPU.finding(level(missed), format!("{card} {what}: {reason}.")),
            None => GPU.ok(format!("{card} {what}.")),
        });
    }
    let is_absent = |card: &&PciCard| {
        let mut slots = status.devices.iter().filter_map(|it| it.pci.as_deref());
        !slots.any(|slot| PciAddress::parse(slot) == PciAddress::parse(&card.address))
    };
    let causes = "devices.use, devices.exclude or CUDA_VISIBLE_DEVICES";
    findings.extend(bus.iter().filter(is_absent).map(|it| left_out(it, causes)));
    (findings, bytes)
}

fn left_out(card: &PciCard, cause: &str) -> Finding {
    let address = &card.address;
    GPU.note(format!(
        "The NVIDIA card at {address} is left out by {cause}."
    ))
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
    use super::*;
    use crate::doctor::assert_findings;
    use crate::policy::Findings;

    #[test]
    fn a_card_without_its_driver_is_a_problem_and_one_given_away_is_not() {
        let card = |slot: u8, driver: &str| PciCard {
            address: format!("0000:0{slot}:00.0"),
            model: 0x2204,
            driver: Some(driver.into()),
        };
        let found = Findings {
            cards: Ok(Vec::new()),
            bus: vec![card(1, "nouveau"), card(2, "vfio-pci")],
            driver: None,
            mask: None,
            proven: Vec::new(),
            proven_file: "cards.json".into(),
        };
        let (findings, bytes) = judge(&Roster::new(&Default::default(), &found, &[]));
        let wanted = [
            (Level::Problem, "install NVIDIA's driver"),
            (Level::Note, "virtual machine"),
        ];
        assert_findings(&findings, &wanted);
        assert_eq!(bytes, 0);
    }
}
