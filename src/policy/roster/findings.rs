//! What a search for GPUs gave.

use std::path::PathBuf;

use pilotlight_kernels::gpu::{self, Api, Card, Kind, Reach};

use super::{CudaFindings, Hiding, VulkanFindings, same_slot};
use crate::api::DeviceId;
use crate::host::{PciCard, ProvenCard, Vendor};
use crate::policy::Cause;

pub struct Findings {
    pub cuda: CudaFindings,
    pub vulkan: VulkanFindings,
    pub bus: Vec<PciCard>,
    /// The cards that have worked here, and the file that says so.
    pub proven: Vec<ProvenCard>,
    pub proven_file: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum SearchError {
    #[error("{0}")]
    Driver(gpu::Error),
    #[error("the search for GPUs failed: {0}")]
    Worker(Cause),
}

pub(super) fn vendor_of(card: &Card) -> Vendor {
    match &card.reach {
        Reach::Cuda { .. } => Vendor::NVIDIA,
        Reach::Vulkan(traits) => Vendor(traits.vendor),
    }
}

impl Findings {
    fn cards(&self) -> impl Iterator<Item = &Card> {
        self.cuda.cards.iter().chain(&self.vulkan.cards).flatten()
    }

    pub(super) fn has_real_card(&self) -> bool {
        self.cards().any(|card| card.kind() != Kind::Software)
    }

    /// AMD's and Intel's GPUs that Vulkan does not list. A slot's later functions are shares of its first.
    pub(super) fn unlisted(&self) -> impl Iterator<Item = &PciCard> {
        self.bus.iter().filter(|it| {
            [Vendor::AMD, Vendor::INTEL].contains(&it.vendor)
                && it.address.ends_with(".0")
                && !self.cards().any(|card| same_slot(&card.pci, &it.address))
        })
    }

    /// The kind and the slot of each GPU that Vulkan should list and does not. They keep their numbers,
    /// or `vulkan:0` would come to mean another card, or a software renderer.
    fn gaps(&self) -> Vec<(Kind, &str)> {
        let on_bus = self
            .unlisted()
            .filter(|_| self.vulkan.hiding == Hiding::None);
        let mut gaps = Vec::from_iter(on_bus.map(|it| (it.kind(), &*it.address)));
        let listed = Vec::from_iter(self.cards().cloned());
        for card in self.absent(Api::Vulkan, &listed) {
            if gaps.iter().all(|(_, slot)| !same_slot(slot, &card.pci)) {
                gaps.push((Kind::Discrete, &card.pci));
            }
        }
        gaps
    }

    /// For one of those.
    pub(super) fn vulkan_ordinal(&self, kind: Kind, slot: &str) -> u32 {
        let listed = self
            .vulkan
            .cards
            .iter()
            .flatten()
            .map(|it| (it.kind(), &*it.pci));
        let before = listed
            .chain(self.gaps())
            .filter(|other| *other < (kind, slot));
        before.count() as u32
    }

    fn renumbered(&self, card: &Card) -> Card {
        let gaps = self
            .gaps()
            .into_iter()
            .filter(|_| card.api() == Api::Vulkan);
        let before = gaps.filter(|gap| *gap < (card.kind(), &*card.pci));
        Card {
            ordinal: card.ordinal + before.count() as u32,
            ..card.clone()
        }
    }

    /// The cards of `earlier` searches and of this one. Each keeps the number that it first had,
    /// and a new one whose number is taken gets the first that is free.
    pub(super) fn listed_with(&self, earlier: &[Card]) -> Vec<Card> {
        let is_new = |card: &&Card| earlier.iter().all(|known| known.uuid != card.uuid);
        let is_free = |cards: &[Card], id| cards.iter().all(|it| DeviceId::of(it) != id);
        let new = self
            .cards()
            .filter(is_new)
            .map(|card| self.renumbered(card));
        let (fitting, clashing): (Vec<_>, Vec<_>) =
            new.partition(|card| is_free(earlier, DeviceId::of(card)));
        let mut cards = [earlier, &fitting].concat();
        for card in clashing {
            let ordinal = (0..)
                .find(|ordinal| is_free(&cards, DeviceId::new(card.api(), *ordinal)))
                .unwrap_or_default();
            cards.push(Card { ordinal, ..card });
        }
        cards
    }

    /// The cards that have worked here through an API, and for which none of `listed` stands.
    pub(super) fn absent(&self, api: Api, listed: &[Card]) -> Vec<&ProvenCard> {
        let stands_for = |card: &ProvenCard, other: &Card| {
            let takes_its_place = match other.api() == api {
                // A card that is new here has replaced the one that had its slot.
                true => self.proven.iter().all(|it| it.uuid != other.uuid),
                // CUDA makes up for Vulkan, and not the other way round.
                false => api == Api::Vulkan || vendor_of(other) != Vendor::NVIDIA,
            };
            // AMD's UUID is only the slot, whose number may shift when any device is added.
            let has_moved = api == Api::Vulkan && other.api() == api && other.name == card.name;
            other.uuid == card.uuid
                || (same_slot(&other.pci, &card.pci) || has_moved) && takes_its_place
        };
        let own = self.proven.iter().filter(|card| card.api == api);
        own.filter(|card| !listed.iter().any(|other| stands_for(card, other)))
            .collect()
    }

    /// For a card that the config asks for without saying.
    pub(super) fn likeliest_api(&self) -> Api {
        let real = self.cards().filter(|card| card.kind() != Kind::Software);
        let vendors = Vec::from_iter(
            real.map(vendor_of)
                .chain(self.bus.iter().map(|it| it.vendor)),
        );
        let has = |vendor| vendors.contains(&vendor);
        match !has(Vendor::NVIDIA) && (has(Vendor::AMD) || has(Vendor::INTEL)) {
            true => Api::Vulkan,
            false => Api::Cuda,
        }
    }
}

#[cfg(test)]
impl Default for Findings {
    fn default() -> Self {
        Self {
            cuda: CudaFindings {
                cards: Ok(Vec::new()),
                driver: None,
                mask: None,
                left_to_vulkan: Vec::new(),
            },
            vulkan: VulkanFindings {
                cards: Ok(Vec::new()),
                hiding: Hiding::None,
                speeds: Default::default(),
            },
            bus: Vec::new(),
            proven: Vec::new(),
            proven_file: "/state/cards.json".into(),
        }
    }
}
