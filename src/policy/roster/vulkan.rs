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
        for card in &findings.bus {
            let known = self.gpus.iter().any(|member| member.is_in(&card.address));
            if !known && [Vendor::AMD, Vendor::INTEL].contains(&card.vendor) {
                self.add_unlisted(card, vulkan);
            }
        }
        if let Err(error @ SearchError::Worker(_)) = &vulkan.cards {
            (self.notes).push(format!("No Vulkan card is known: {error}."));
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
        let failing = (twin.uuid.as_ref()).is_some_and(|it| findings.cuda.failing.contains(it));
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
            // Only a card that CUDA has had is missed, but CUDA may yet find any.
            self.incomplete |= *missed;
            *missed &= twin.uuid.is_some();
        }
        None
    }

    fn add_unlisted(&mut self, card: &PciCard, vulkan: &VulkanFindings) {
        let (why, maker) = (vulkan.why_unlisted(Some(card)), card.vendor.name());
        // A container that was given some of the cards sees all of them on the bus.
        let mut listed = vulkan.cards.iter().flatten();
        let withheld = matches!(card.barred, Some((_, Bar::Absent)))
            && listed.any(|it| it.kind() != Kind::Software);
        if is_discrete(card) && vulkan.hiding == Hiding::None {
            let standing = unusable(why, !card.is_lent() && !withheld);
            let member = self.add(
                self.free_id(Api::Vulkan, 0),
                &format!("{maker} card"),
                standing,
            );
            member.pci = Some(card.address.clone());
        } else {
            let address = &card.address;
            (self.hidden).push(format!("The {maker} GPU at {address} is left out: {why}."));
        }
    }
}

fn is_named(devices: &Devices, member: &Member) -> bool {
    let mut choices = devices.r#use.iter();
    choices.any(|choice| matches!(choice, Choice::Card(name, _) if member.is(name)))
}

/// Whether it is a card of its own, and recent enough to be missed.
fn is_discrete(card: &PciCard) -> bool {
    match card.vendor {
        // Vega 20, Polaris, Vega 10, Polaris again, and then Fiji and every Navi.
        Vendor::AMD => matches!(
            card.model,
            0x66a0..=0x66af | 0x67c0..=0x67ff | 0x6860..=0x687f | 0x6980..=0x699f | 0x6fdf | 0x7300..=0x75ff
        ),
        // Intel's integrated GPUs all have this one slot.
        _ => !same_slot(&card.address, "00:02.0"),
    }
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
