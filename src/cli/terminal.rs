//! Putting text from elsewhere on a terminal.

use console::{Term, measure_text_width};

/// Text that cannot command a terminal: each control character but the newline and the tab becomes
/// a visible sign. It goes by single characters, so a sequence gains nothing by coming in pieces.
pub fn harmless(text: &str) -> String {
    const CONTROL_PICTURES: u32 = 0x2400;
    let shown = text.chars().filter_map(|character| match character {
        '\n' | '\t' => Some(character),
        // Before a newline it means nothing, and elsewhere it would overwrite the line.
        '\r' => None,
        '\0'..' ' => char::from_u32(CONTROL_PICTURES + u32::from(character)),
        _ if character.is_control() => Some(char::REPLACEMENT_CHARACTER),
        _ => Some(character),
    });
    shown.collect()
}

/// Text that starts in the column `margin`, and keeps to it. Only a terminal has its lines broken.
pub fn hanging(text: &str, margin: usize) -> String {
    let width = Term::stdout().size_checked().map(|size| size.1.into());
    let room = width.map_or(usize::MAX, |it: usize| it.saturating_sub(margin).max(20));
    wrap(text, room).join(&format!("\n{:margin$}", ""))
}

fn wrap(text: &str, room: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for paragraph in text.lines() {
        let (mut line, mut used) = (Vec::new(), 0);
        for word in paragraph.split(' ') {
            let width = measure_text_width(word);
            if used > 0 && used + width > room {
                lines.push(std::mem::take(&mut line).join(" "));
                used = 0;
            }
            line.push(word);
            used += width + 1;
        }
        lines.push(line.join(" "));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_and_not_obeyed() {
        assert_eq!(harmless("a\x1b[2J\x07\u{9b}\r\n\té"), "a␛[2J␇\u{fffd}\n\té");
    }

    #[test]
    fn lines_break_between_words() {
        assert_eq!(wrap("one two three\nfour", 7), ["one two", "three", "four"]);
    }
}
