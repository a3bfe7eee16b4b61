//! The engine's tally and the status, for Prometheus.
//!
//! The registry is made anew for each scrape, so a model's series go when the model does, and no
//! label's value comes from a request. The encoder escapes the values.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::failure::Failure;
use super::{Service, health};
use crate::api::{DeviceState, DeviceStatus, Error, ModelStatus, Status, word_for};

type Labels = Vec<(&'static str, String)>;

struct Scrape(Registry);

pub(super) async fn scrape(State(service): State<Service>) -> Result<Response, Failure> {
    let status = health::examine(&service).await.ok();
    let mut scrape = Scrape(Registry::with_prefix("pilotlight"));
    scrape.service(status.as_ref());
    service.engine.tally().register(&mut scrape.0);
    if let Some(status) = &status {
        scrape.load(status);
        scrape.devices(&status.devices);
        scrape.models(&status.models);
    }
    let mut text = String::new();
    prometheus_text::encode(&mut text, &scrape.0).map_err(|_| Error::interrupted())?;
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response())
}

impl Scrape {
    fn service(&mut self, status: Option<&Status>) {
        let build = vec![("version", env!("CARGO_PKG_VERSION").into())];
        self.gauges("build_info", "The daemon's version", [(build, 1)]);
        let now = status.map_or(health::DOWN.into(), |it| word_for(&it.state));
        let states = ["ok", "degraded", health::DOWN]
            .map(|state| (vec![("state", state.into())], u64::from(state == now)));
        self.gauges("state", "1 for the state that the service is in", states);
    }

    fn load(&mut self, status: &Status) {
        let (memory, attention) = (status.memory, status.attention_state);
        #[rustfmt::skip]
        let gauges = [
            ("uptime_seconds", "Time since the daemon started", status.uptime),
            ("requests_running", "Requests that are being computed", Some(status.running as u64)),
            ("requests_queued", "Requests that wait", Some(status.queued as u64)),
            ("host_memory_size_bytes", "The host's memory, within the cgroup's limit", memory.map(|it| it.total)),
            ("host_memory_available_bytes", "The host's memory that is free or in caches", memory.map(|it| it.available)),
            ("attention_state_used_bytes", "Attention state on the host, the prompt cache included", attention.map(|it| it.used)),
            ("attention_state_limit_bytes", "The most attention state that the host keeps", attention.map(|it| it.cap)),
        ];
        for (name, help, value) in gauges {
            if let Some(value) = value {
                let gauge = Gauge::<u64, AtomicU64>::default();
                gauge.set(value);
                self.0.register(name, help, gauge);
            }
        }
    }

    fn devices(&mut self, devices: &[DeviceStatus]) {
        use DeviceState::{Asleep, Ready, Restarting, Starting, Unavailable};

        let id = |device: &DeviceStatus| ("device", device.id.to_string());
        let each = |value: fn(&DeviceStatus) -> Option<u64>| {
            (devices.iter()).filter_map(move |it| Some((vec![id(it)], value(it)?)))
        };
        let names = (devices.iter()).map(|it| (vec![id(it), ("name", it.name.clone())], 1));
        self.gauges("device_info", "A device's name", names);
        let states = devices.iter().flat_map(|it| {
            [Starting, Ready, Asleep, Restarting, Unavailable].map(|state| {
                let labels = vec![id(it), ("state", word_for(&state))];
                (labels, u64::from(state == it.state))
            })
        });
        self.gauges("device_state", "1 for the state that it is in", states);
        self.counters(
            "device_restarts",
            "Workers that were replaced",
            each(|it| Some(it.restarts.into())),
        );
        self.counters(
            "device_faults",
            "Workers that were lost or failed to start",
            each(|it| Some(it.faults.into())),
        );
        self.gauges(
            "device_memory_size_bytes",
            "A card's memory",
            each(|it| Some(it.memory?.total)),
        );
        self.gauges(
            "device_memory_free_bytes",
            "A card's memory that no program holds",
            each(|it| Some(it.memory?.free)),
        );
    }

    fn models(&mut self, models: &[ModelStatus]) {
        let name = |model: &ModelStatus| ("model", model.name.clone());
        let weights = models.iter().map(|it| (vec![name(it)], it.weights));
        self.gauges("model_weights_bytes", "A loaded model's weights", weights);
        let contexts = models.iter().map(|it| (vec![name(it)], it.context as u64));
        self.gauges("model_context_tokens", "A loaded model's context", contexts);
        // The CPU may have more than one stage of a model.
        let mut layers = BTreeMap::<Labels, u64>::new();
        for model in models {
            for stage in &model.stages {
                let labels = vec![name(model), ("device", stage.device.to_string())];
                *layers.entry(labels).or_default() += stage.layers as u64;
            }
        }
        self.gauges("model_layers", "A model's layers on a device", layers);
    }

    fn gauges(&mut self, name: &str, help: &str, all: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Gauge<u64, AtomicU64>>::default();
        for (labels, value) in all {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }

    fn counters(&mut self, name: &str, help: &str, all: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in all {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }
}
