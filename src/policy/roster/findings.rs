//! What a search for GPUs gave.

use std::path::PathBuf;

use pilotlight_kernels::gpu::{self, Api, Card, Kind, Reach};

use super::{CudaFindings, VulkanFindings, same_slot};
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

    /// The cards of `earlier` searches and of this one. Each keeps the number that it first had,
    /// and a new one whose number is taken gets the first that is free.
    pub(super) fn listed_with(&self, earlier: &[Card]) -> Vec<Card> {
        let is_new = |card: &&Card| earlier.iter().all(|known| known.uuid != card.uuid);
        let is_free = |cards: &[Card], id| cards.iter().all(|it| DeviceId::of(it) != id);
        let new = self.cards().filter(is_new).cloned();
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
            other.uuid == card.uuid || same_slot(&other.pci, &card.pci) && takes_its_place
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
                failing: Vec::new(),
            },
            vulkan: VulkanFindings {
                cards: Ok(Vec::new()),
                hiding: super::Hiding::None,
                speeds: Default::default(),
            },
            bus: Vec::new(),
            proven: Vec::new(),
            proven_file: "/state/cards.json".into(),
        }
    }
}
