//! Where messages come from: a line editor with its history, or a pipe.

use std::fs::DirBuilder;
use std::io::{self, BufRead, IsTerminal, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::api::{Bytes, MAX_REQUEST_BYTES};
use crate::cli::Outcome;
use crate::cli::answer::note;
use crate::config::chat_history;

const FENCE: &str = r#"""""#;
const LINES_REMEMBERED: usize = 1000;

pub struct Input {
    /// Absent for a pipe or a file.
    editor: Option<DefaultEditor>,
    history: Option<PathBuf>,
}

enum Line {
    Text(String),
    Dropped,
    End,
}

impl Input {
    pub fn open(with_history: bool) -> Outcome<Self> {
        let mut input = Self {
            editor: None,
            history: None,
        };
        if io::stdin().is_terminal() {
            let config = Config::builder()
                .max_history_size(LINES_REMEMBERED)?
                .history_ignore_space(true)
                // So that standard output has only the answers, where it is redirected.
                .behavior(Behavior::PreferTerm);
            let editor = input
                .editor
                .insert(DefaultEditor::with_config(config.build())?);
            input.history = chat_history().filter(|_| with_history);
            if let Some(file) = input.history.as_ref().filter(|file| file.exists())
                && let Err(error) = editor.load_history(file)
            {
                input.give_up_history(&error);
            }
        }
        Ok(input)
    }

    pub fn is_typed(&self) -> bool {
        self.editor.is_some()
    }

    /// A line, a paste, or all that lies between two fences. Nothing at the end of input.
    pub fn message(&mut self) -> Outcome<Option<String>> {
        loop {
            let message = match self.line("> ")? {
                Line::Text(line) if line.trim() == FENCE => self.block()?,
                Line::Text(line) => line,
                Line::Dropped => {
                    eprintln!("Ctrl-D or /bye leaves.");
                    continue;
                }
                Line::End => return Ok(None),
            };
            if !message.trim().is_empty() {
                self.remember(&message);
                return Ok(Some(message));
            }
        }
    }

    fn block(&mut self) -> Outcome<String> {
        let mut block = String::new();
        loop {
            match self.line("… ")? {
                Line::Text(line) if line.trim() != FENCE => block.extend([&line, "\n"]),
                Line::Dropped => return Ok(String::new()),
                _ => return Ok(block.trim_end().to_owned()),
            }
            check_length(block.len())?;
        }
    }

    fn line(&mut self, prompt: &str) -> Outcome<Line> {
        let Some(editor) = &mut self.editor else {
            return piped_line();
        };
        match editor.readline(prompt) {
            Ok(line) => Ok(Line::Text(line)),
            Err(ReadlineError::Interrupted) => Ok(Line::Dropped),
            Err(ReadlineError::Eof) => Ok(Line::End),
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                note("That line was dropped, since it is not UTF-8. Set the terminal to UTF-8.");
                Ok(Line::Text(String::new()))
            }
            Err(error) => Err(format!("The terminal cannot be read: {error}.").into()),
        }
    }

    /// At once, so that a closed terminal loses nothing. The editor makes the file private.
    fn remember(&mut self, message: &str) {
        let Some(editor) = &mut self.editor else {
            return;
        };
        let kept = editor.add_history_entry(message).and_then(|_| {
            let Some(file) = &self.history else {
                return Ok(());
            };
            let folder = file.parent().unwrap_or(file);
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(folder)?;
            editor.append_history(file)
        });
        if let Err(error) = kept {
            self.give_up_history(&error);
        }
    }

    fn give_up_history(&mut self, error: &ReadlineError) {
        if let Some(file) = self.history.take() {
            note(&format!(
                "What you type is not saved, since {} cannot be used: {error}. Mend or delete it, or pass --no-history.",
                file.display()
            ));
        }
    }
}

fn piped_line() -> Outcome<Line> {
    let (mut bytes, input) = (Vec::new(), io::stdin().lock());
    let mut input = input.take(MAX_REQUEST_BYTES as u64 + 1);
    if input.read_until(b'\n', &mut bytes)? == 0 {
        return Ok(Line::End);
    }
    check_length(bytes.len())?;
    let line = String::from_utf8(bytes)
        .map_err(|_| "The piped input is not UTF-8 text. Convert it with iconv.")?;
    let line = line.trim_start_matches('\u{feff}');
    Ok(Line::Text(line.trim_end_matches(['\r', '\n']).to_owned()))
}

fn check_length(bytes: usize) -> Outcome {
    if bytes > MAX_REQUEST_BYTES {
        let limit = Bytes(MAX_REQUEST_BYTES as u64);
        return Err(
            format!("A message is longer than the limit of {limit}. Send less text.").into(),
        );
    }
    Ok(())
}
