//! What the scheduler knows of each device, and asking the cards what they have free.

use std::collections::BTreeMap;
use std::sync::Arc;

use ractor::ActorRef;
use tokio::sync::oneshot;

use crate::actors::device;
use crate::api::{DeviceId, DeviceState, DeviceStatus};
use crate::policy::{Absence, Gpu, Member, Room, Roster, Standing};
use crate::state::Generation;

/// A device's actor, while its worker is ready.
type Ready = Option<(ActorRef<device::Message>, Generation)>;

#[derive(Default)]
pub struct Devices {
    /// Absent while GPUs are being looked for.
    pub roster: Option<Arc<Roster>>,
    known: BTreeMap<DeviceId, (DeviceStatus, Ready)>,
}

impl Devices {
    pub fn set(&mut self, status: DeviceStatus, ready: Ready) {
        self.known.insert(status.id, (status, ready));
    }

    /// Gives the cards that were on the last roster, and are not on this one.
    pub fn enrol(&mut self, roster: Arc<Roster>) -> Vec<DeviceId> {
        let wanted = |member: &&Member| member.left_out().is_none();
        let listed = |id: &DeviceId| {
            roster
                .gpus
                .iter()
                .filter(wanted)
                .any(|member| member.id == *id)
        };
        let dropped = self
            .known
            .extract_if(.., |id, _| id.is_gpu() && !listed(id));
        let dropped = dropped.map(|(id, _)| id).collect();
        self.roster = Some(roster);
        dropped
    }

    pub fn state(&self, id: DeviceId) -> Option<DeviceState> {
        self.known.get(&id).map(|(status, _)| status.state)
    }

    pub fn fall_asleep(&mut self, card: DeviceId) {
        if let Some((status, ready)) = self.known.get_mut(&card) {
            (status.state, status.pid, status.memory, *ready) =
                (DeviceState::Asleep, None, None, None);
        }
    }

    /// Gives the cards that were asleep, and are now taken to be starting.
    pub fn wake_all(&mut self) -> Vec<DeviceId> {
        let statuses = self.known.values_mut().map(|(status, _)| status);
        let asleep = statuses.filter(|status| status.state == DeviceState::Asleep);
        let woken = asleep.map(|status| {
            status.state = DeviceState::Starting;
            status.id
        });
        woken.collect()
    }

    pub fn statuses(&self) -> impl Iterator<Item = &DeviceStatus> {
        self.known.values().map(|(status, _)| status)
    }

    /// Nothing, if that worker has been lost.
    pub fn status_of(&mut self, worker: Generation) -> Option<&mut DeviceStatus> {
        let mut known = self.known.values_mut();
        let found = known.find(|(_, ready)| ready.as_ref().is_some_and(|it| it.1 == worker));
        found.map(|(status, _)| status)
    }

    /// Whether the service is degraded while this device is not ready.
    pub fn is_expected(&self, id: DeviceId) -> bool {
        let mut members = self.roster.iter().flat_map(|roster| &roster.gpus);
        !members.any(|member| {
            member.id == id && matches!(member.standing, Standing::Unusable { missed: false, .. })
        })
    }

    /// If the actor has just ended, its supervisor's news of that is on the way.
    pub fn order(&self, device: DeviceId, message: device::Message) {
        if let Some((_, Some((actor, _)))) = self.known.get(&device) {
            let _ = actor.cast(message);
        }
    }

    /// The roster, once each of its cards is either ready or not worth waiting for.
    pub fn settled(&self) -> Option<Arc<Roster>> {
        let on_its_way =
            |status: &DeviceStatus| status.id.is_gpu() && status.state == DeviceState::Starting;
        self.roster
            .clone()
            .filter(|_| !self.statuses().any(on_its_way))
    }

    /// A worker answers in order, so its figure allows for each load and unload that it has been
    /// given. The future gives nothing if the worker is lost first.
    pub fn measure(&self, member: &Member) -> impl Future<Output = Option<Gpu>> + use<> {
        let (reply, free) = oneshot::channel();
        self.order(member.id, device::Message::Measure(reply));
        let known = self.known.get(&member.id);
        let down = known.filter(|(_, ready)| ready.is_none());
        let down = down.map(|(status, _)| status.reason.clone().unwrap_or_default());
        let member = member.clone();
        async move {
            let room = match (member.standing, down) {
                (Standing::Unwanted(why), _) => Err(Absence::Unwanted(why.into())),
                (Standing::Spare(why), _) => Err(Absence::Unwanted(why)),
                (
                    Standing::Unusable {
                        reason,
                        missed: true,
                    },
                    _,
                ) => Err(Absence::Down(reason)),
                (Standing::Unusable { reason, .. }, _) => Err(Absence::Unusable(reason)),
                (Standing::Usable(_), Some(reason)) => Err(Absence::Down(reason)),
                (Standing::Usable(card), None) => Ok(Room {
                    free: free.await.ok()?,
                    total: card.memory,
                    bandwidth: Room::bandwidth_of(&card),
                    reserve: member.reserve,
                    layers: member.layers,
                    own_memory: member.own_memory,
                }),
            };
            let (id, name) = (member.id, member.name);
            Some(Gpu { id, name, room })
        }
    }
}
