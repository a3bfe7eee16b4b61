//! The status in one line.

use crate::api::{DeviceId, DeviceState, DeviceStatus, ModelStatus, State, Status};

const MAX_CHARACTERS: usize = 300;

/// `held` names the models that are loaded, or on their way to that. `troubles` are those of the front
/// ends and the config, which degrade no answer but may keep every request away.
pub fn of(status: &Status, held: &[String], troubles: impl Iterator<Item = String>) -> String {
    let mut parts = reasons(status);
    let models = status.models.iter().filter(|it| !it.stages.is_empty());
    let serving = devices(models.clone());
    match status.state {
        State::Ok => {
            parts.extend(models.map(|it| format!("{} on {}", it.name, devices([it]))));
        }
        State::Degraded if serving.is_empty() => {}
        State::Degraded => parts.push(format!("serving on {serving}")),
    }
    parts.extend(loads(status, held));
    if parts.is_empty() {
        parts.push("no model loaded".into());
    }
    parts.extend(requests(status));
    let state = match status.state {
        State::Ok => "ok",
        State::Degraded => "degraded",
    };
    let mut line = format!("{state}: {}", parts.join(", "));
    line.extend(troubles.map(|trouble| format!(". {}", gist(&trouble))));
    match line.char_indices().nth(MAX_CHARACTERS) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line,
    }
}

pub fn while_stopping(status: &Status) -> String {
    match Vec::from_iter(requests(status)).join(", ") {
        none if none.is_empty() => "stopping".into(),
        requests => format!("stopping: {requests}"),
    }
}

/// Each reason without its remedy, which `pilotlight status` and the log have.
fn reasons(status: &Status) -> Vec<String> {
    let device_of = |reason: &str| {
        let is_about = |it: &&DeviceStatus| reason.starts_with(&format!("{} ", it.id));
        status.devices.iter().find(is_about).and_then(outage)
    };
    let outages = Vec::from_iter(status.reasons.iter().filter_map(|it| device_of(it)));
    // Beside an outage, the other reasons are as a rule its consequences.
    match outages.is_empty() {
        true => Vec::from_iter(status.reasons.iter().map(|it| gist(it).to_owned())),
        false => outages,
    }
}

fn outage(device: &DeviceStatus) -> Option<String> {
    let what = match device.state {
        DeviceState::Restarting => "lost",
        DeviceState::Unavailable => "unavailable",
        DeviceState::Starting | DeviceState::Ready | DeviceState::Asleep => return None,
    };
    let (id, reason) = (device.id, device.reason.as_deref()?);
    Some(match crate::api::driver_code(reason) {
        Some(code) => format!("{id} {what} (error {code})"),
        None => format!("{id} {what} ({})", gist(reason)),
    })
}

fn gist(reason: &str) -> &str {
    let ends = ["; ", ". "].map(|end| reason.find(end).unwrap_or(reason.len()));
    reason[..ends[0].min(ends[1])].trim_end_matches('.')
}

fn devices<'a>(models: impl IntoIterator<Item = &'a ModelStatus>) -> String {
    let mut devices = Vec::<DeviceId>::new();
    for stage in models.into_iter().flat_map(|model| &model.stages) {
        if !devices.contains(&stage.device) {
            devices.push(stage.device);
        }
    }
    Vec::from_iter(devices.iter().map(DeviceId::to_string)).join("+")
}

fn loads(status: &Status, held: &[String]) -> Vec<String> {
    let uploads = status.devices.iter().filter_map(|device| {
        let upload = device.upload.as_ref()?;
        let percent = upload.done * 100 / upload.total.max(1);
        let text = format!("loading {} on {} ({percent}%)", upload.model, device.id);
        Some((&upload.model, text))
    });
    let (uploading, mut loads): (Vec<_>, Vec<_>) = uploads.unzip();
    let is_told_of = |name: &String| {
        uploading.contains(&name)
            || status.models.iter().any(|model| model.name == *name)
            || (status.reasons.iter()).any(|it| it.starts_with(&format!("{name}: ")))
    };
    let others = held.iter().filter(|name| !is_told_of(name));
    loads.extend(others.map(|name| format!("loading {name}")));
    loads
}

fn requests(status: &Status) -> impl Iterator<Item = String> {
    [(status.running, "running"), (status.queued, "queued")]
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!("{count} {what}"))
}
