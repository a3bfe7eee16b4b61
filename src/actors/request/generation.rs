//! An answer, token by token.

use std::time::Instant;

use tokio::sync::mpsc;

use super::booking::Booking;
use super::constraint::Constraint;
use super::formed::Formed;
use super::guessing::Guessing;
use super::steering::Steering;
use crate::api::{Count, Done, Error, Event, Finish, Generate, Timing, ToolChoice, Usage};
use crate::policy::Report;
use crate::text::{Answer, Expected, Prompt, Reader, Sampler};

/// All that the `done` event is made from. It is valid at every await, since a cancel may come at
/// any of them.
pub struct Generation {
    arrival: Instant,
    booking: Option<Booking>,
    pub form: Option<Formed>,
    pub guessing: Guessing,
    /// In a stream, it also keeps what the client had no room for yet.
    reader: Reader,
    steering: Steering,
    stream: bool,
    finish: Finish,
    usage: Usage,
    /// When the first and the latest token were sampled.
    times: Option<(Instant, Instant)>,
    notes: Vec<String>,
}

impl Generation {
    pub fn new(arrival: Instant) -> Self {
        Self {
            arrival,
            booking: None,
            form: None,
            guessing: Guessing::default(),
            reader: Reader::new(Expected::default(), Answer::new(Vec::new(), false), false),
            steering: Steering::default(),
            stream: false,
            finish: Finish::Cancelled,
            usage: Usage::default(),
            times: None,
            notes: Vec::new(),
        }
    }

    pub async fn run(
        &mut self,
        booking: Booking,
        prompt: Prompt,
        from_chat: bool,
        settings: &Generate,
        events: &mpsc::Sender<Event>,
    ) -> Result<(), Error> {
        let model = std::sync::Arc::clone(&booking.model);
        let (tokenizer, context) = (&model.tokenizer, model.weights.context());
        let mut stops = settings.stop.clone();
        if from_chat && !settings.ignore_eos {
            stops.extend_from_slice(model.template.stops());
        }
        let mut banned = tokenizer.suppressed_tokens().to_vec();
        if settings.ignore_eos {
            banned.extend(tokenizer.end_tokens());
        }
        if settings.tool_choice == ToolChoice::None {
            banned.extend(prompt.expected.opener(tokenizer));
        }
        self.steering = Steering::new(&model, &prompt.expected, settings);
        let sampling = model.sampling.for_request(&settings.sampling);
        let mut sampler = Sampler::new(&sampling, &prompt.tokens, &banned);
        let text = Answer::new(stops, from_chat && tokenizer.prefixes_space());
        self.reader = Reader::new(prompt.expected, text, settings.single_call);
        self.stream = settings.stream;
        self.usage.prompt = prompt.tokens.len();
        self.notes = prompt.notes;
        let room = context.tokens - self.usage.prompt;
        let limit = settings.max_tokens.unwrap_or(room).min(room);
        let booking = self.booking.insert(booking);

        let mut constraint = Constraint::default();
        if self.form.is_some() {
            self.reader.expect_form();
        }

        self.finish = loop {
            if let Some(form) = &mut self.form {
                form.steer(&self.reader, &mut constraint);
            }
            self.steering.steer(&self.reader, &mut constraint).await?;
            let logits = self.guessing.row(booking).await?;
            if limit == 0 {
                break Finish::Length;
            }
            let mask = constraint.mask().await?;
            let token = sampler.sample(&logits[..tokenizer.vocabulary_size()], mask.as_ref());
            let now = Instant::now();
            self.times.get_or_insert((now, now)).1 = now;
            self.usage.completion += 1;
            if tokenizer.end_tokens().contains(&token) {
                break Finish::Stop;
            }

            self.reader.push_token(token, tokenizer);
            let (was_guessed, room) = (self.guessing.take(token), limit - self.usage.completion);
            let repeats = match was_guessed {
                true => None,
                false => self.guessing.repeats(room, tokenizer.end_tokens()),
            };
            let (is_complete, outlook) = constraint.accept(token, repeats.as_deref()).await?;
            let has_value = is_complete && self.form.is_some() && !self.reader.is_aside();
            let has_calls = is_complete && self.steering.complete(&self.reader);
            if self.reader.stopped() || has_value || has_calls {
                break Finish::Stop;
            } else if room == 0 {
                break Finish::Length;
            }
            match was_guessed {
                true => self.guessing.advance(booking),
                false => self
                    .guessing
                    .resume(booking, (token, room), repeats, outlook),
            }
            if self.stream
                && self.reader.has_news()
                && let Ok(place) = events.try_reserve()
            {
                place.send(Event::Delta(self.reader.news()));
            }
        };

        if self.finish == Finish::Length && settings.max_tokens != Some(limit) {
            self.notes.push(format!(
                "The answer was cut off where it filled the context of {} tokens.",
                Count(context.tokens)
            ));
            self.notes.extend_from_slice(&context.notes);
        }
        Ok(())
    }

    /// The last delta, if there is text left to stream, and `done`.
    pub async fn finish(mut self) -> Vec<Event> {
        let report = match self.booking.take() {
            Some(booking) => {
                self.guessing.settle(&booking);
                booking.finish().await
            }
            None => Report::default(),
        };
        let finish = self.reader.finish(self.finish);
        let unsent = (self.stream && self.reader.has_news()).then(|| self.reader.news());
        let whole = self.reader.whole();
        self.notes.extend_from_slice(self.reader.notes());
        self.notes
            .extend(self.steering.doubts(&whole.tool_calls).await);
        let mut data = None;
        if let Some(form) = self.form.take() {
            match form
                .conclude(&whole.text, finish, self.reader.stopped())
                .await
            {
                Ok(value) => data = value,
                Err(note) => self.notes.push(note),
            }
        }
        let done = Done {
            text: whole.text,
            data,
            tool_calls: whole.tool_calls,
            thinking: whole.thinking,
            finish,
            usage: Usage {
                cached: report.cached,
                ..self.usage
            },
            timing: self.timing(),
            devices: report.devices.into_iter().collect(),
            recoveries: report.recoveries,
            recomputed: report.recomputed.try_into().ok(),
            degraded: report.degraded,
            notes: [self.notes, report.notes].concat(),
        };
        unsent
            .map(Event::Delta)
            .into_iter()
            .chain([Event::Done(done)])
            .collect()
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }

    fn timing(&self) -> Timing {
        let Some((first, latest)) = self.times else {
            return Timing::default();
        };
        let hundredths = |value: f64| (value * 100.0).round() / 100.0;
        let rate = (self.usage.completion - 1) as f64 / (latest - first).as_secs_f64();
        Timing {
            first_token_ms: hundredths((first - self.arrival).as_secs_f64() * 1000.0),
            tokens_per_second: if rate.is_finite() {
                hundredths(rate)
            } else {
                0.0
            },
            guessed: self.guessing.guessed,
            accepted: self.guessing.accepted,
        }
    }
}
