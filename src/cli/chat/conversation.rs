//! The turns of a chat. The daemon keeps them in a session, which it trims to the context. They are
//! kept here too, so that a session can be filled again after a restart.

use std::io;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Args;
use super::interrupt::Interrupt;
use crate::api::{Code, DeviceId, Done, Error, Event, Finish};
use crate::cli::Outcome;
use crate::cli::answer::{Printer, note, notes};
use crate::cli::client::{Connection, unexpected};
use crate::cli::greeting::await_daemon;

/// How long a restart may take, a draining stop included.
const RESTART: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(200);
/// A message that three daemons in a row did not survive may be what ends them.
const MOST_TRIES: u32 = 3;
const FAREWELL: Duration = Duration::from_secs(1);

pub struct Conversation {
    args: Args,
    daemon: Connection,
    interrupt: Interrupt,
    session: String,
    /// Each question with its answer.
    turns: Vec<(String, String)>,
    /// The session holds what `turns` does, or as much of it as fits.
    in_step: bool,
    hung_up: bool,
    /// Those of the last answer, so that only changes are told.
    devices: Vec<DeviceId>,
    notes: Vec<String>,
}

impl Conversation {
    pub fn start(args: Args, interrupt: Interrupt) -> Outcome<Self> {
        Ok(Self {
            daemon: args.daemon.connect_or_start(&args.model)?,
            args,
            interrupt,
            // Whoever knows the name can go on with the session.
            session: format!("chat-{:032x}", fastrand::u128(..)),
            turns: Vec::new(),
            in_step: false,
            hung_up: false,
            devices: Vec::new(),
            notes: Vec::new(),
        })
    }

    pub fn clear(&mut self) {
        self.turns.clear();
        self.in_step = false;
    }

    pub fn system(&self) -> Option<&str> {
        self.args.system.as_deref()
    }

    pub fn set_system(&mut self, text: Option<&str>) {
        self.args.system = text.map(str::to_owned);
        // A session takes a new system prompt, but never gives one up.
        self.in_step &= text.is_some();
    }

    pub fn model_name(&mut self) -> Outcome<String> {
        // The daemon may have restarted since the last turn.
        (self.in_step, self.hung_up) = (false, true);
        self.call_again()?;
        self.hung_up = false;
        plan(&mut self.daemon)
    }

    /// The old model stays if the new one cannot be used.
    pub fn set_model(&mut self, name: &str) -> Outcome {
        self.leave();
        // First, or the new model would be planned around the memory that the old one holds.
        let was_own = self.daemon.stop_own();
        (self.in_step, self.hung_up) = (false, true);
        let model = Some(name.to_owned());
        let new = self.args.daemon.connect_or_start(&model);
        match new.and_then(|mut daemon| plan(&mut daemon).map(|_| daemon)) {
            Ok(daemon) => (self.daemon, self.args.model, self.hung_up) = (daemon, model, false),
            Err(error) => {
                if was_own {
                    self.daemon = self.args.daemon.connect_or_start(&self.args.model)?;
                }
                return Err(error);
            }
        }
        Ok(())
    }

    pub fn say(&mut self, text: &str) -> Outcome {
        self.interrupt.begin();
        let outcome = self.answer(text);
        let stopped = self.interrupt.end();
        if stopped {
            (self.in_step, self.hung_up) = (false, true);
        }
        match outcome {
            Ok(done) => {
                self.tell(&done);
                // A daemon that is short of sessions.memory has dropped ours, and says so.
                self.in_step &= !done.notes.iter().any(|it| it.contains("sessions.memory"));
                self.turns.push((text.to_owned(), done.text));
            }
            Err(_) if stopped => note("Stopped. That turn is not part of the conversation."),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn answer(&mut self, text: &str) -> Outcome<Done> {
        let (mut tries, mut first_turn) = (1, 0);
        loop {
            self.reconnect()?;
            self.interrupt.guard(self.daemon.socket().try_clone()?);
            let mut printer = Printer::default();
            let last = self.send(text, first_turn, &mut printer);
            printer.finish()?;
            let loss = match last {
                Ok(Event::Done(done)) => {
                    if first_turn > 0 {
                        self.turns.drain(..first_turn);
                        note(&format!(
                            "The oldest {first_turn} of this chat's turns were dropped, since the context has no room for them."
                        ));
                    }
                    self.in_step = true;
                    return Ok(done);
                }
                // A session trims only the turns that it already has.
                Ok(Event::Error(Error {
                    code: Code::ContextOverflow | Code::TooLarge,
                    ..
                })) if !self.in_step && first_turn < self.turns.len() => {
                    first_turn += (self.turns.len() - first_turn).div_ceil(2);
                    continue;
                }
                Ok(Event::Error(error)) if error.code == Code::Interrupted => error.into(),
                Ok(other) => return Err(unexpected(other)),
                // Standard output has failed, and not the daemon.
                Err(error) if error.is::<io::Error>() => return Err(error),
                Err(error) => error,
            };
            (self.in_step, self.hung_up) = (false, true);
            if tries == MOST_TRIES || self.interrupt.is_pressed() {
                return Err(loss);
            }
            tries += 1;
            note(
                "Pilotlight has stopped or restarted. The conversation is kept, and this answer starts again.",
            );
        }
    }

    fn send(&mut self, text: &str, first_turn: usize, printer: &mut Printer) -> Outcome<Event> {
        let message = |role, content: &str| json!({"role": role, "content": content});
        let mut messages = Vec::from_iter(self.system().map(|it| message("system", it)));
        if !self.in_step {
            match self.forget()? {
                Event::Forgotten => {}
                refusal => return Ok(refusal),
            }
            for (question, answer) in &self.turns[first_turn..] {
                messages.extend([message("user", question), message("assistant", answer)]);
            }
        }
        messages.push(message("user", text));
        let request = json!({
            "messages": Value::Array(messages),
            "session": self.session,
            "think": self.args.think,
            "max_tokens": self.args.max_tokens,
            "temperature": self.args.temperature,
            "stream": true,
        });
        self.daemon.exchange(request, |event| printer.show(event))
    }

    fn reconnect(&mut self) -> Outcome {
        let (start, mut told) = (Instant::now(), false);
        while self.hung_up {
            match self.call_again() {
                Ok(()) => self.hung_up = false,
                Err(error) if start.elapsed() > RESTART || self.interrupt.is_pressed() => {
                    return Err(error);
                }
                Err(_) if told => std::thread::sleep(RETRY),
                Err(_) => {
                    told = true;
                    note(&format!(
                        "Waiting up to {} s for Pilotlight to come back.",
                        RESTART.as_secs()
                    ));
                }
            }
        }
        Ok(())
    }

    /// Ctrl-C ends the wait for a daemon that is frozen or starting.
    fn call_again(&mut self) -> Outcome {
        self.args.daemon.reconnect(&mut self.daemon)?;
        self.interrupt.guard(self.daemon.socket().try_clone()?);
        await_daemon(self.daemon.socket())
    }

    fn tell(&mut self, done: &Done) {
        let moved = !self.devices.is_empty() && self.devices != done.devices;
        let notes = notes(done, moved);
        // What has befallen this very answer is news, even if it befell the last one too.
        if done.finish == Finish::Length || done.recoveries > 0 {
            self.notes.clear();
        }
        for news in notes.iter().filter(|it| !self.notes.contains(it)) {
            note(news);
        }
        (self.devices, self.notes) = (done.devices.clone(), notes);
    }

    fn forget(&mut self) -> Outcome<Event> {
        let request = json!({"op": "forget", "session": self.session});
        self.daemon.exchange(request, |_| Ok(()))
    }

    /// Takes the conversation out of the daemon's memory, if that can be done at once.
    fn leave(&mut self) {
        if self.daemon.is_own() {
            return;
        }
        if self.hung_up {
            let _ = self.args.daemon.reconnect(&mut self.daemon);
        }
        if self
            .daemon
            .socket()
            .set_read_timeout(Some(FAREWELL))
            .is_ok()
        {
            let _ = self.forget();
        }
    }
}

impl Drop for Conversation {
    fn drop(&mut self) {
        self.leave();
    }
}

/// The model's name, once it is known to be usable.
fn plan(daemon: &mut Connection) -> Outcome<String> {
    match daemon.exchange(json!({"op": "plan"}), |_| Ok(()))? {
        Event::Plan(layout) => Ok(layout.model),
        other => Err(unexpected(other)),
    }
}
