//! Turns the bytes of tokens into text that is safe to send: whole characters, and nothing that
//! may yet prove to be the start of a stop string.

pub struct Answer {
    stops: Vec<Stop>,
    /// The start of a character whose other bytes have not come.
    partial: Vec<u8>,
    /// What has been released, and then what is held back.
    text: String,
    released: usize,
    trim_leading_space: bool,
    stopped: bool,
}

impl Answer {
    /// `trim_leading_space` drops one space at the very start, which belongs to the tokenizer.
    pub fn new(stops: Vec<String>, trim_leading_space: bool) -> Self {
        let stops = stops.into_iter().filter(|stop| !stop.is_empty());
        Self {
            stops: stops.map(Stop::new).collect(),
            partial: Vec::new(),
            text: String::new(),
            released: 0,
            trim_leading_space,
            stopped: false,
        }
    }

    /// Takes a token's bytes, and returns the text that can now be sent.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        for character in self.decode(bytes).chars() {
            if self.stopped {
                break;
            }
            self.append(character);
        }
        let held = self.stops.iter().map(|stop| stop.matched).max();
        self.release(held.filter(|_| !self.stopped).unwrap_or(0))
    }

    /// Whether a stop string was met. Neither it nor anything after it is released.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// Releases what was held back. A character that the token limit cut in two is dropped.
    pub fn finish(&mut self) -> String {
        self.partial.clear();
        self.stops.clear();
        self.release(0)
    }

    /// All that has been released.
    pub fn text(&self) -> &str {
        &self.text[..self.released]
    }

    fn decode(&mut self, bytes: &[u8]) -> String {
        self.partial.extend_from_slice(bytes);
        let last = self.partial.utf8_chunks().last();
        let tail = last.map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if unfinished { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.partial[..whole]).into_owned();
        self.partial.drain(..whole);
        text
    }

    fn append(&mut self, character: char) {
        if std::mem::take(&mut self.trim_leading_space) && character == ' ' {
            return;
        }
        self.text.push(character);
        let bytes = &self.text.as_bytes()[self.text.len() - character.len_utf8()..];
        // Of stop strings that end together, the longest starts first.
        if let Some(length) = self
            .stops
            .iter_mut()
            .filter_map(|stop| stop.advance(bytes))
            .max()
        {
            self.text.truncate(self.text.len() - length);
            self.stopped = true;
        }
    }

    fn release(&mut self, held: usize) -> String {
        let start = std::mem::replace(&mut self.released, self.text.len() - held);
        self.text[start..self.released].to_owned()
    }
}

/// A Knuth-Morris-Pratt matcher, which never looks at a byte of the answer again.
struct Stop {
    bytes: Vec<u8>,
    /// For each prefix, the longest shorter prefix that also ends it.
    borders: Vec<usize>,
    /// How long a prefix the answer now ends with.
    matched: usize,
}

impl Stop {
    fn new(text: String) -> Self {
        let mut stop = Self {
            bytes: text.into_bytes(),
            borders: vec![0],
            matched: 0,
        };
        for end in 1..stop.bytes.len() {
            stop.borders
                .push(stop.step(stop.borders[end - 1], stop.bytes[end]));
        }
        stop
    }

    /// Reads a character, and gives the stop string's length if that completes it.
    fn advance(&mut self, character: &[u8]) -> Option<usize> {
        for &byte in character {
            self.matched = self.step(self.matched, byte);
        }
        (self.matched == self.bytes.len()).then_some(self.matched)
    }

    fn step(&self, mut matched: usize, byte: u8) -> usize {
        while self.bytes.get(matched) != Some(&byte) {
            if matched == 0 {
                return 0;
            }
            matched = self.borders[matched - 1];
        }
        matched + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(stops: &[&str]) -> Answer {
        Answer::new(stops.iter().map(|&stop| stop.into()).collect(), false)
    }

    #[test]
    fn an_emoji_spread_over_four_tokens_comes_whole() {
        let mut answer = answer(&[]);
        let chunks = Vec::from_iter("🦙".bytes().map(|byte| answer.push(&[byte])));
        assert_eq!(chunks, ["", "", "", "🦙"]);
    }

    #[test]
    fn a_character_cut_by_the_token_limit_is_dropped() {
        let mut answer = answer(&[]);
        assert_eq!(answer.push(b"ok \xf0\x9f"), "ok ");
        assert_eq!(answer.finish(), "");
        assert_eq!(answer.text(), "ok ");
    }

    #[test]
    fn bytes_that_are_no_character_are_replaced() {
        let mut answer = answer(&[]);
        assert_eq!(answer.push(b"a\xff"), "a\u{fffd}");
        assert_eq!(answer.push(b"\xe2\x82"), "");
        assert_eq!(answer.push(b"b"), "\u{fffd}b");
    }

    #[test]
    fn a_stop_string_is_cut_inside_and_across_tokens() {
        let mut answer = answer(&["END"]);
        assert_eq!(answer.push(b"the E"), "the ");
        assert_eq!(answer.push(b"N"), "");
        assert!(!answer.stopped());
        assert_eq!(answer.push(b"Ding"), "");
        assert!(answer.stopped());
        assert_eq!(answer.push(b"more") + &answer.finish(), "");
        assert_eq!(answer.text(), "the ");
    }

    #[test]
    fn a_near_miss_is_sent_once() {
        let mut answer = answer(&["END", ""]);
        assert_eq!(answer.push(b"EN"), "");
        assert_eq!(answer.push(b"TER EN"), "ENTER ");
        assert_eq!(answer.finish(), "EN");
        assert_eq!(answer.finish(), "");
        assert_eq!((answer.text(), answer.stopped()), ("ENTER EN", false));
    }

    #[test]
    fn only_the_first_space_is_trimmed() {
        let mut answer = Answer::new(vec![" a".into()], true);
        let chunks = [&b""[..], b" ", b"a", b" b"].map(|piece| answer.push(piece));
        assert_eq!(chunks, ["", "", "a", " b"]);
    }

    #[test]
    fn any_split_of_any_text_agrees_with_a_plain_search() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut word = |most: usize| -> String {
                let length = random.usize(1..=most);
                (0..length)
                    .map(|_| ['a', 'é', 'è', '🦙'][random.usize(..4)])
                    .collect()
            };
            let (text, stops) = (word(30), [word(5), word(5)]);
            let found = stops
                .iter()
                .filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at)));
            let cut = found.min().map(|(_, start)| start);

            let mut answer = Answer::new(stops.to_vec(), false);
            let pieces = text.as_bytes().chunks(random.usize(1..8));
            let sent = String::from_iter(pieces.map(|piece| answer.push(piece))) + &answer.finish();
            assert_eq!(sent, text[..cut.unwrap_or(text.len())], "{text} {stops:?}");
            assert_eq!((answer.text(), answer.stopped()), (&*sent, cut.is_some()));
        }
    }
}
