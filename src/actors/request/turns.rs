//! Where the prompts that follow a conversation's are likely to part from it.
//!
//! Templates rewrite earlier turns in many ways, so the only sure way to know is to render what might
//! follow.

use crate::actors::loader::Model;
use crate::api::{Chat, Message, Role};
use crate::state::common_length;

/// The tokens at the end of a system prompt that are likely to hold the time of day.
const CHANGING_TAIL: usize = 64;

/// The tokens of `prompt` that another question in place of the last would share, and those that one
/// more turn would.
pub fn turns(model: &Model, chat: &Chat, prompt: &[u32]) -> Vec<usize> {
    let asked = chat.messages.iter().rposition(|it| it.role == Role::User);
    let instead = asked.map(|index| asking_otherwise(chat, index));
    let mut longer = chat.clone();
    let next_turn = [Role::Assistant, Role::User].map(|role| Message::new(role, "0"));
    longer.messages.extend(next_turn);

    let shared = |other: Chat| shared(model, &other, prompt);
    let before_question = instead.and_then(shared);
    let is_first_turn = asked == Some(1) && chat.messages[0].role == Role::System;
    let before_time = before_question
        .filter(|length| is_first_turn && *length >= 4 * CHANGING_TAIL)
        .map(|length| length - CHANGING_TAIL);
    let all = [before_time, before_question, shared(longer)];
    all.into_iter().flatten().collect()
}

/// The tokens of `prompt` that come before anyone speaks: the system prompt and the tools.
pub fn preamble(model: &Model, chat: &Chat, prompt: &[u32]) -> usize {
    let is_system = |message: &&Message| message.role == Role::System;
    let first = chat.messages.iter().take_while(is_system).count();
    shared(model, &asking_otherwise(chat, first), prompt).unwrap_or(0)
}

/// The chat up to a message, with a question in its place that starts differently.
fn asking_otherwise(chat: &Chat, index: usize) -> Chat {
    let content = match chat.messages.get(index) {
        Some(it) if it.content.trim_start().starts_with('0') => "x",
        _ => "0",
    };
    let mut other = chat.clone();
    other.messages.truncate(index);
    other.messages.push(Message::new(Role::User, content));
    other
}

fn shared(model: &Model, other: &Chat, prompt: &[u32]) -> Option<usize> {
    let other = model.template.render(other, &model.tokenizer).ok()?;
    // What really follows may merge with the last of them.
    common_length(prompt, &other.tokens).checked_sub(1)
}
