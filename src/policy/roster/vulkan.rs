//! Which of the cards that Vulkan lists are worth using, and what its search says of AMD's and Intel's
//! cards that it does not.

use std::collections::BTreeMap;

use pilotlight_kernels::gpu::{Api, Card, Kind};

use super::findings::vendor_of;
use super::{Findings, Member, Roster, SearchError, Standing, same_slot, unusable};
use crate::config::{CardName, Choice, Devices};
use crate::host::{Bar, PciCard, Vendor};

/// An integrated GPU must be this many times as fast as the CPU, since it also costs a copy of the
/// weights and of the attention state, and one timing is no more exact.
const WORTHWHILE: f64 = 1.1;

pub struct VulkanFindings {
    pub cards: Result<Vec<Card>, SearchError>,
    pub hiding: Hiding,
    /// By UUID, for integrated GPUs: the speed, where the CPU's is 1, or why it is not known.
    pub speeds: BTreeMap<String, Result<f64, String>>,
}

/// What the environment does to the loader's list of drivers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hiding {
    None,
    /// With this variable. Cards that are not listed may be hidden on purpose.
    Some(&'static str),
    All,
}

impl Roster {
    /// After CUDA's cards, which come first where both see one.
    pub(super) fn enrol_vulkan(&mut self, devices: &Devices, findings: &Findings) {
        let (vulkan, listed) = (&findings.vulkan, self.listed.clone());
        for card in listed.iter().filter(|card| card.api() == Api::Vulkan) {
            let member = self.add_listed(card, findings).clone();
            let spare = match &member.standing {
                Standing::Usable(_) => self.why_spare(card, &member, devices, findings),
                // It would be of little use even if it could run.
                Standing::Unusable { reason, .. }
                    if !is_named(devices, &member)
                        && (card.kind() != Kind::Discrete || self.twin_of(card).is_some()) =>
                {
                    Some(reason.clone())
                }
                _ => None,
            };
            if let Some((why, member)) = spare.zip(self.gpus.last_mut()) {
                member.standing = Standing::Spare(why);
            }
        }
        if vulkan.hiding == Hiding::All {
            return;
        }
        for card in findings.absent(Api::Vulkan, &listed) {
            let on_bus = findings
                .bus
                .iter()
                .find(|it| same_slot(&it.address, &card.pci));
            let why = vulkan.why_unlisted(on_bus.filter(|_| self.is_vacant(card)));
            self.add_proven(card, &why, findings);
        }
        for card in findings.unlisted() {
            if !self.gpus.iter().any(|member| member.is_in(&card.address)) {
                self.add_unlisted(card, devices, findings);
            }
        }
        if let Err(error @ SearchError::Worker(_)) = &vulkan.cards {
            (self.notes).push(format!("No Vulkan card is known: {error}."));
            self.incomplete = true;
        }
    }

    /// Why a card that could run is not to.
    fn why_spare(
        &mut self,
        card: &Card,
        member: &Member,
        devices: &Devices,
        findings: &Findings,
    ) -> Option<String> {
        let (id, named) = (member.id, is_named(devices, member));
        if let Some(twin) = self.twin_of(card) {
            return self.settle_twins(twin, member, devices, findings);
        }
        let anyway = format!("name {id} in devices.use to use it anyway");
        match card.kind() {
            _ if named => None,
            _ if vendor_of(card) == Vendor::NVIDIA && findings.cuda.mask.is_some() => {
                Some(format!("CUDA_VISIBLE_DEVICES hides it from CUDA; {anyway}"))
            }
            Kind::Discrete => None,
            Kind::Software => Some(format!(
                "it is a software renderer, far slower than Pilotlight's own CPU kernels; {anyway}"
            )),
            Kind::Integrated => match findings.vulkan.speeds.get(&card.uuid) {
                Some(Ok(WORTHWHILE..)) => None,
                Some(Ok(speed)) => Some(format!(
                    "it is an integrated GPU with at most {:.0}% of the CPU's speed; {anyway}",
                    (speed * 100.0).ceil()
                )),
                Some(Err(why)) => Some(format!(
                    "it is an integrated GPU, and could not be timed against the CPU ({why}); {anyway}"
                )),
                None => {
                    self.untimed.push(card.clone());
                    None
                }
            },
        }
    }

    /// The index of the member that is the same card under CUDA. Without a slot to go by, a card of
    /// NVIDIA's is taken to be one that CUDA has.
    fn twin_of(&self, card: &Card) -> Option<usize> {
        let is_twin = |member: &Member| match card.pci.is_empty() {
            true => member.is_usable(),
            false => member.is_in(&card.pci),
        };
        let is_nvidias = vendor_of(card) == Vendor::NVIDIA;
        let mut members = self.gpus.iter();
        members.position(|it| is_nvidias && it.id.api() == Some(Api::Cuda) && is_twin(it))
    }

    /// Leaves a card to one API, and says why if that is not Vulkan.
    fn settle_twins(
        &mut self,
        twin: usize,
        member: &Member,
        devices: &Devices,
        findings: &Findings,
    ) -> Option<String> {
        let (id, twin) = (member.id, &mut self.gpus[twin]);
        let asked = |member: &Member| {
            // A slot names both.
            let mut choices = devices.r#use.iter();
            choices.any(|choice| match choice {
                Choice::Card(CardName::Pci(_), _) | Choice::Cpu(_) => false,
                Choice::Card(name, _) => member.is(name),
                Choice::AnyCard(api) => *api == member.id.api(),
            })
        };
        let failing = (findings.cuda.left_to_vulkan.iter()).any(|slot| twin.is_in(slot));
        let works = twin.is_usable() && !failing;
        if asked(member) && !(asked(twin) && works) {
            if !asked(twin) {
                twin.standing = Standing::Spare(format!("it is the same card as {id}"));
            }
            return None;
        }
        if devices.exclude.iter().any(|name| twin.is(name)) {
            return Some(format!(
                "it is the same card as {}, which devices.exclude names",
                twin.id
            ));
        }
        if works {
            return Some(format!(
                "it is the same card as {}, and CUDA is faster",
                twin.id
            ));
        }
        if let Standing::Unusable { reason, missed } = &mut twin.standing {
            *reason = format!("{reason}. Vulkan reaches it as {id}");
            // Only a card that CUDA has had is missed, but it may yet find any that its module has.
            let mut bus = findings
                .bus
                .iter()
                .filter(|it| it.driver.as_deref() == Some("nvidia"));
            let wanted = devices
                .r#use
                .iter()
                .all(|it| !matches!(it, Choice::Card(..)));
            self.incomplete |= *missed && wanted && bus.any(|it| member.is_in(&it.address));
            *missed &= twin.uuid.is_some();
        }
        None
    }

    fn add_unlisted(&mut self, card: &PciCard, devices: &Devices, findings: &Findings) {
        let (why, maker) = (findings.vulkan.why_unlisted(Some(card)), card.vendor.name());
        let address = &card.address;
        if findings.vulkan.hiding != Hiding::None {
            return (self.hidden).push(format!("The {maker} GPU at {address} is left out: {why}."));
        }
        // A container that was given some of the cards sees all of them on the bus.
        let withheld = matches!(card.barred, Some((_, Bar::Absent | Bar::Sandbox)))
            && findings.has_real_card();
        let id = self.free_id(Api::Vulkan, findings.vulkan_ordinal(card.kind(), address));
        let standing = unusable(&why, !card.is_lent() && !withheld);
        let member = self.add(id, &format!("{maker} GPU"), standing);
        member.pci = Some(address.clone());
        if card.kind() != Kind::Discrete && !is_named(devices, member) {
            let why = format!("{why}; `pilotlight restart {id}` looks for it again");
            member.standing = Standing::Spare(why);
        }
    }
}

fn is_named(devices: &Devices, member: &Member) -> bool {
    let mut choices = devices.r#use.iter();
    choices.any(|choice| matches!(choice, Choice::Card(name, _) if member.is(name)))
}

impl VulkanFindings {
    /// The first thing to put right, from the kernel up.
    fn why_unlisted(&self, on_bus: Option<&PciCard>) -> String {
        let Some(card) = on_bus else {
            return match &self.cards {
                Err(error) => error.to_string(),
                Ok(_) => {
                    "no Vulkan driver lists it; look for it with `vulkaninfo --summary` and `lspci`"
                        .into()
                }
            };
        };
        match (card.driver.as_deref(), &card.barred, &self.cards, self.hiding) {
            _ if card.is_lent() => "it is given to a virtual machine".into(),
            (None, ..) => "no kernel driver has it; install its firmware (on Debian: firmware-amd-graphics or firmware-misc-nonfree), take any nomodeset off the kernel's command line, and reboot".into(),
            (Some("radeon"), ..) => "the radeon kernel driver has it, and Vulkan needs amdgpu, which only cards since 2012 can use".into(),
            (_, Some((file, bar)), ..) => why_barred(file, bar),
            (_, _, Err(error), _) => error.to_string(),
            (.., Hiding::Some(variable)) => format!("none of the Vulkan drivers that {variable} leaves lists it"),
            _ => "no installed Vulkan driver lists it; install Mesa's (on Debian and Ubuntu: sudo apt install mesa-vulkan-drivers), or a later Mesa if the card is new".into(),
        }
    }

    /// For a card that the config asks for. `ids` are those that there are.
    pub(super) fn why_absent(&self, ids: &str) -> String {
        match (&self.cards, self.hiding) {
            (_, Hiding::All) => "VK_LOADER_DRIVERS_DISABLE hides every Vulkan driver".into(),
            (Err(error), _) => error.to_string(),
            _ if ids.is_empty() => "Vulkan lists no card; `pilotlight doctor` may know why".into(),
            _ => format!(
                "there is no such card to use: Vulkan lists {ids}; check devices.use against `pilotlight doctor`"
            ),
        }
    }
}

fn why_barred(file: &str, bar: &Bar) -> String {
    match bar {
        Bar::Mode {
            group,
            admits_group: true,
        } => format!(
            "this user may not open {file}; add it to the group {group} (sudo usermod -aG {group} USER), and log in again or restart the service"
        ),
        Bar::Mode { group, .. } => format!(
            "this user may not open {file}, and nor may its group, {group}; change the udev rule that sets its mode"
        ),
        Bar::Sandbox => format!(
            "the device rules of this service or container forbid {file}; allow it (DeviceAllow=char-drm in systemd, --device /dev/dri in Docker), and restart Pilotlight"
        ),
        Bar::Absent => format!(
            "{file} does not exist; pass it into this container (docker run --device /dev/dri)"
        ),
    }
}
