//! Showing an answer as it comes: its text on standard output, and its thinking on standard error.

use std::io::{self, IsTerminal, Write};

use super::terminal::harmless;
use crate::api::{Delta, Done, Event};

#[derive(Default)]
pub struct Printer {
    line_open: bool,
    thought_open: bool,
}

impl Printer {
    pub fn show(&mut self, event: Event) -> io::Result<()> {
        let Event::Delta(Delta { text, thinking, .. }) = event else {
            return Ok(());
        };
        if !thinking.is_empty() {
            eprint!("{}", console::style(harmless(&thinking)).for_stderr().dim());
            self.thought_open = true;
        }
        if text.is_empty() {
            return Ok(());
        }
        if std::mem::take(&mut self.thought_open) {
            eprintln!("\n");
        }
        self.line_open = !text.ends_with('\n');
        print(&text)
    }

    /// Ends the lines that are open.
    pub fn finish(self) -> io::Result<()> {
        if self.thought_open {
            eprintln!();
        }
        print(if self.line_open { "\n" } else { "" })
    }
}

/// A file or a pipe gets the model's very bytes, and a terminal none that it would obey.
pub fn print(text: &str) -> io::Result<()> {
    let mut output = io::stdout();
    match output.is_terminal() {
        true => output.write_all(harmless(text).as_bytes())?,
        false => output.write_all(text.as_bytes())?,
    }
    output.flush()
}

pub fn note(text: &str) {
    let label = console::style("note:").for_stderr().yellow();
    eprintln!("{label} {}", harmless(text));
}

/// All that there is to say of an answer. With `moved`, its devices are news even if all is well.
pub fn notes(done: &Done, moved: bool) -> Vec<String> {
    let mut notes = done.notes.clone();
    if done.degraded || moved {
        let devices = Vec::from_iter(done.devices.iter().map(ToString::to_string));
        notes.push(format!("This ran on {}.", devices.join(", ")));
    }
    if done.recoveries > 0 {
        let count = done.recoveries;
        notes.push(format!("The answer went on after {count} lost worker(s)."));
    }
    notes
}
