//! From a request's input to the tokens of its prompt.

use super::{history, turns};
use crate::actors::loader::Model;
use crate::api::{Chat, Error, Input, Message, Purpose};
use crate::state::SHORTEST_PREFIX;
use crate::text::Prompt;

/// The share of the context that a session leaves for an answer, unless the request allows less.
const ANSWER_SHARE: usize = 8;

pub struct Reading {
    pub prompt: Prompt,
    /// What the prompt was rendered from, with the earlier turns that were kept.
    pub chat: Option<Chat>,
    /// See [`Job::turns`](crate::policy::Job::turns).
    pub turns: Vec<usize>,
    /// See [`Job::keepable`](crate::policy::Job::keepable). What is said in a chat never is.
    pub keepable: usize,
}

/// `earlier` is the turns of the request's session, if it has one.
pub fn read(
    model: &Model,
    input: Input,
    purpose: &Purpose,
    earlier: Option<Vec<Message>>,
) -> Result<Reading, Error> {
    let tokenizer = &model.tokenizer;
    let (text, tokens) = match input {
        Input::Chat(chat) => return read_chat(model, chat, purpose, earlier),
        Input::Text(text) => {
            let tokens = tokenizer.encode_raw(&text);
            (text, tokens)
        }
        Input::Tokens(tokens) => (spell(model, &tokens)?, tokens),
    };
    let notes = Vec::new();
    Ok(Reading {
        keepable: tokens.len(),
        prompt: Prompt {
            text,
            tokens,
            notes,
            ..Prompt::default()
        },
        chat: None,
        turns: Vec::new(),
    })
}

fn read_chat(
    model: &Model,
    mut chat: Chat,
    purpose: &Purpose,
    earlier: Option<Vec<Message>>,
) -> Result<Reading, Error> {
    let context = model.weights.context().tokens;
    let settings = match purpose {
        Purpose::Generate(settings) => Some(settings),
        _ => None,
    };
    let render = |chat: &Chat| model.template.render(chat, &model.tokenizer);
    let mut prompt = match earlier {
        Some(earlier) => {
            let allowed = settings.and_then(|it| it.max_tokens).unwrap_or(usize::MAX);
            let room = allowed.min(context / ANSWER_SHARE).max(1);
            history::continue_from(earlier, &mut chat, context - room, render)?
        }
        None => render(&chat)?,
    };
    prompt.notes.extend_from_slice(model.template.notes());

    let runs = settings.is_some() && prompt.tokens.len() < context;
    let turns = match runs && model.weights.sizes.state.forgets() {
        true => turns::turns(model, &chat, &prompt.tokens),
        false => Vec::new(),
    };
    let keepable = match runs && prompt.tokens.len() >= SHORTEST_PREFIX {
        true => turns::preamble(model, &chat, &prompt.tokens),
        false => 0,
    };
    Ok(Reading {
        keepable,
        prompt,
        chat: Some(chat),
        turns,
    })
}

fn spell(model: &Model, tokens: &[u32]) -> Result<String, Error> {
    let vocabulary = model.weights.program.vocabulary;
    if let Some(token) = tokens.iter().find(|token| **token as usize >= vocabulary) {
        let (name, last) = (&model.weights.name, vocabulary - 1);
        return Err(Error::bad_request(format!(
            "There is no token {token} in {name}. Use ids from 0 to {last}."
        )));
    }
    let pieces = tokens
        .iter()
        .flat_map(|token| model.tokenizer.piece(*token));
    Ok(String::from_utf8_lossy(&Vec::from_iter(pieces.copied())).into_owned())
}
