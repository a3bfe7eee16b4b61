//! A card that both APIs see. Vulkan stands in for CUDA from the time that CUDA cannot start on it,
//! until a CUDA worker is ready. Plans never have both.

use pilotlight_kernels::gpu::{Api, Card};

use super::State;
use super::record::{Phase, Record};
use crate::api::{DeviceId, DeviceState};
use crate::policy::Doubt;

impl State {
    /// Whether a card that the roster calls usable may get a worker. A search that was under way does
    /// not know that CUDA has got ready meanwhile.
    pub(super) fn admits(&mut self, card: &Card) -> bool {
        if card.api() == Api::Cuda || card.pci.is_empty() || self.is_left_to_vulkan(card) {
            return true;
        }
        let in_slot = |it: &&Record| it.card.as_ref().is_some_and(|other| other.pci == card.pci);
        let mut records = self.devices.values().filter(in_slot);
        if records.any(|it| it.id.api() == Some(Api::Cuda) && it.healthy_since.is_some()) {
            return false;
        }
        // If CUDA finds the card later, it has to get ready before it takes over.
        self.search.known.left_to_vulkan.push(card.pci.clone());
        true
    }

    fn is_left_to_vulkan(&self, card: &Card) -> bool {
        self.search.known.left_to_vulkan.contains(&card.pci)
    }

    /// The same card under the other API, whether or not it is in use.
    fn twin_of(&self, id: DeviceId) -> Option<Card> {
        let card = self.devices[&id]
            .card
            .as_ref()
            .filter(|it| !it.pci.is_empty())?;
        let mut listed = self.search.known.listed.iter();
        listed
            .find(|it| it.api() != card.api() && it.pci == card.pci)
            .cloned()
    }

    /// For a device whose worker could not start.
    pub(super) fn leave_to_vulkan(&mut self, id: DeviceId) {
        if let (DeviceId::Cuda(_), Some(twin)) = (id, self.twin_of(id))
            && !self.is_left_to_vulkan(&twin)
        {
            self.search.known.left_to_vulkan.push(twin.pci);
            self.search_now();
        }
    }

    /// For a device whose worker is ready, before the scheduler hears of that.
    pub(super) fn claim_card(&mut self, id: DeviceId) {
        let (DeviceId::Cuda(_), Some(twin)) = (id, self.twin_of(id)) else {
            return;
        };
        if !self.is_left_to_vulkan(&twin) {
            return;
        }
        (self.search.known.left_to_vulkan).retain(|slot| *slot != twin.pci);
        let stand_in = DeviceId::of(&twin);
        if self.devices.get(&stand_in).is_some_and(|it| !it.stood_down) {
            self.retire(stand_in);
            let record = self.record(stand_in);
            (record.phase, record.case, record.stood_down) = (Phase::Asleep, None, true);
            record.end_health();
            // Answers go on as they do after a loss.
            let why = format!("{id} has its card now");
            self.report_lost(stand_in, DeviceState::Unavailable, why, Doubt::None);
        }
        self.search_now();
    }
}
