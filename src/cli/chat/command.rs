//! Telling a command from a message.

use crate::api::did_you_mean;

pub const HELP: &str = r#"/new            Start a new conversation
/model [NAME]   Show the model, or go on with another
/system [TEXT]  Show or set the system prompt; "/system off" removes it
/help           Show this
/bye            Leave, as Ctrl-D does

Paste several lines, or put them between two lines of """.
Start a message with // to send one that starts with /."#;

#[derive(Debug, PartialEq)]
pub enum Command<'a> {
    Say(&'a str),
    New,
    Model(Option<&'a str>),
    System(Option<&'a str>),
    Help,
    Bye,
}

impl<'a> Command<'a> {
    pub fn read(message: &'a str) -> Result<Self, String> {
        let line = message.trim();
        let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let rest = Some(rest.trim()).filter(|rest| !rest.is_empty());
        let is_name = |name: &str| !name.is_empty() && name.chars().all(char::is_alphabetic);
        Ok(match word.strip_prefix('/') {
            Some("?") => Self::Help,
            Some(name) if is_name(name) => match &*name.to_lowercase() {
                "new" | "clear" => Self::New,
                "model" => Self::Model(rest),
                "system" => Self::System(rest),
                "help" => Self::Help,
                "bye" | "exit" | "quit" => Self::Bye,
                _ => {
                    let hint = did_you_mean(word, ["/new", "/model", "/system", "/help", "/bye"]);
                    return Err(format!(
                        "There is no command {word}.{hint} /help lists them, and /{word} sends it as a message."
                    ));
                }
            },
            Some(name) if name.strip_prefix('/').is_some_and(is_name) => Self::Say(&line[1..]),
            // Paths and pasted code start with a slash too.
            _ => Self::Say(message),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_word_after_a_slash_is_a_command() {
        for text in [
            "/etc/fstab is what?",
            "// a comment",
            "/* c */",
            "  indented",
        ] {
            assert_eq!(Command::read(text), Ok(Command::Say(text)));
        }
        assert_eq!(Command::read("//new car"), Ok(Command::Say("/new car")));
        assert_eq!(Command::read(" /Model  a "), Ok(Command::Model(Some("a"))));
        assert!(Command::read("/modle").unwrap_err().contains("\"/model\""));
    }
}
