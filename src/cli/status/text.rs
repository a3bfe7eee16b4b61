//! The status, for people. Colour and broken lines are only for a terminal.

use console::{measure_text_width, style};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::api::{
    Bytes, Count, DeviceState, DeviceStatus, Incident, ModelStatus, StageStatus, State, Status,
    Upload, word_for,
};
use crate::cli::terminal::{hanging, harmless};

#[derive(Default)]
struct Page(String);

impl Page {
    /// `text` may come from a model's file or a driver. Its later lines start below its first.
    fn line(&mut self, lead: &str, text: &str) {
        let text = hanging(&harmless(text), measure_text_width(lead));
        self.0.extend([lead, &text, "\n"]);
    }

    fn heading(&mut self, title: &str) {
        self.0 += &format!("\n{}\n", style(title).bold());
    }
}

pub fn describe(status: &Status) -> String {
    let mut page = Page::default();
    summary(status, &mut page);
    page.heading("Devices");
    let widest = |cell: fn(&DeviceStatus) -> String| {
        let widths = status.devices.iter().map(|device| cell(device).len());
        widths.max().unwrap_or(0)
    };
    let widths = (
        widest(|it| it.id.to_string()),
        widest(|it| word_for(&it.state)),
    );
    for it in &status.devices {
        device(it, widths, status, &mut page);
    }
    page.heading("Models");
    if status.models.is_empty() {
        page.line("  ", "none loaded");
    }
    for it in &status.models {
        model(it, &mut page);
    }
    if let Some(state) = status.attention_state {
        page.heading("Prompt cache");
        let (used, cap) = (Bytes(state.used), Bytes(state.cap));
        page.line("  ", &format!("{used} of at most {cap}"));
    }
    if !status.history.is_empty() {
        page.heading("History");
    }
    // The latest first, since a screen that is too small loses its last lines.
    for incident in status.history.iter().rev() {
        let time = style(local(&incident.time)).dim();
        page.line(&format!("  {time}  "), &recount(incident));
    }
    page.0
}

fn summary(status: &Status, page: &mut Page) {
    let state = style(word_for(&status.state)).bold();
    let state = match status.state {
        State::Ok => state.green(),
        State::Degraded => state.yellow(),
    };
    let facts = [
        Some(format!("{} running", status.running)),
        Some(format!("{} queued", status.queued)),
        (status.tokens_per_second).map(|speed| format!("last answer {speed:.1} tokens/s")),
        status.uptime.map(|seconds| format!("up {}", span(seconds))),
    ];
    page.line(&format!("{state}: "), &listed(facts));
    for reason in &status.reasons {
        page.line(&format!("  {} ", style("!").red().bold()), reason);
    }
    for note in &status.notes {
        page.line("  - ", note);
    }
    if status.state == State::Degraded {
        page.line("  ", "`pilotlight doctor` looks further.");
    }
}

fn device(device: &DeviceStatus, widths: (usize, usize), status: &Status, page: &mut Page) {
    let (id, (id_width, state_width)) = (device.id, widths);
    let state = style(word_for(&device.state));
    let state = match device.state {
        DeviceState::Ready => state.green(),
        DeviceState::Asleep => state.cyan(),
        DeviceState::Starting | DeviceState::Restarting => state.yellow(),
        DeviceState::Unavailable => state.red(),
    };
    let memory = match id.is_gpu() {
        true => device.memory.map(|it| (it.free, it.total)),
        false => status.memory.map(|it| (it.available, it.total)),
    };
    let headline = [
        Some(device.name.clone()),
        memory.map(|(free, total)| format!("{} of {} free", Bytes(free), Bytes(total))),
    ];
    let lead = format!("  {id:id_width$}  {state:state_width$}  ");
    page.line(&lead, &listed(headline));

    let some = |count: u32, noun| (count > 0).then(|| counted(count as usize, noun));
    let details = listed([
        device.kernels.as_ref().map(|set| format!("{set} kernels")),
        device.threads.map(|threads| counted(threads, "thread")),
        device.pci.clone(),
        device.pid.map(|pid| format!("pid {pid}")),
        some(device.faults, "fault"),
        some(device.restarts, "restart"),
    ]);
    let remarks = [
        Some(details).filter(|details| !details.is_empty()),
        (device.reason.clone()).filter(|why| !status.reasons.iter().any(|it| it.contains(why))),
        (device.state == DeviceState::Asleep)
            .then(|| "idle, so it has no worker; the next request for it wakes it".into()),
        device
            .next_try
            .map(|seconds| format!("next try in {seconds} s; `pilotlight restart {id}` tries now")),
        device.upload.as_ref().map(|Upload { model, done, total }| {
            let percent = (done * 100).checked_div(*total).unwrap_or(100);
            format!("uploading {model}: {percent}% of {}", Bytes(*total))
        }),
    ];
    for remark in remarks.into_iter().flatten() {
        page.line(&" ".repeat(measure_text_width(&lead)), &remark);
    }
}

fn model(model: &ModelStatus, page: &mut Page) {
    let context = format!("context {}", Count(model.context));
    let stages = model.stages.iter().map(share);
    let more = [
        (model.weights > 0).then(|| format!("{} of weights", Bytes(model.weights))),
        (model.sleeps_in).map(|seconds| format!("sleeps in {}", span(seconds))),
    ];
    let facts = listed([context].into_iter().chain(stages).map(Some).chain(more));
    page.line("  ", &format!("{}  {facts}", model.name));
    for note in &model.notes {
        page.line("    ", note);
    }
}

fn share(stage: &StageStatus) -> String {
    let layers = format!("{} on {}", counted(stage.layers, "layer"), stage.device);
    match stage.cpu_experts {
        0 => layers,
        count => format!("{layers} (the experts of {count} on the CPU)"),
    }
}

fn recount(incident: &Incident) -> String {
    let mut line = format!("{} {}", incident.device, word_for(&incident.what));
    if let Some(since) = &incident.since {
        let count = Count(incident.count as usize);
        line += &format!(" {count} times since {}", local(since));
    }
    if let Some(reason) = &incident.reason {
        line += &format!(": {reason}");
    }
    line
}

fn listed(facts: impl IntoIterator<Item = Option<String>>) -> String {
    Vec::from_iter(facts.into_iter().flatten()).join(", ")
}

fn counted(count: usize, noun: &str) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{} {noun}{ending}", Count(count))
}

fn span(seconds: u64) -> String {
    let (minutes, hours) = (seconds / 60, seconds / 3600);
    match seconds {
        ..60 => format!("{seconds} s"),
        60..3600 => format!("{minutes} min"),
        3600..86_400 => format!("{hours} h {} min", minutes % 60),
        _ => format!("{} d {} h", hours / 24, hours % 24),
    }
}

fn local(time: &str) -> String {
    time.parse::<Timestamp>().map_or_else(
        |_| harmless(time),
        |time| {
            time.to_zoned_datetime(TimeZone::system())
                .strftime("%F %T")
                .to_string()
        },
    )
}
