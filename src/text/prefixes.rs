//! A set of byte strings that can say which of them a text starts with.

/// A sorted list, searched as a trie would be: each byte of the text narrows the range.
pub struct Prefixes<K, V>(Vec<(K, V)>);

impl<K: AsRef<[u8]>, V> Prefixes<K, V> {
    /// Empty keys are left out. Of equal keys, the first is kept.
    pub fn new(entries: impl IntoIterator<Item = (K, V)>) -> Self {
        let mut entries = Vec::from_iter(entries);
        entries.retain(|(key, _)| !key.as_ref().is_empty());
        entries.sort_by(|a, b| a.0.as_ref().cmp(b.0.as_ref()));
        entries.dedup_by(|a, b| a.0.as_ref() == b.0.as_ref());
        Self(entries)
    }

    /// The length and value of each key that `text` starts with, shortest first.
    pub fn of<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = (usize, &'a V)> {
        let mut range = self.0.as_slice();
        let firsts = text.iter().enumerate().map_while(move |(depth, byte)| {
            range =
                &range[range.partition_point(|(key, _)| key.as_ref().get(depth) < Some(byte))..];
            range =
                &range[..range.partition_point(|(key, _)| key.as_ref().get(depth) == Some(byte))];
            range.first().map(|first| (depth + 1, first))
        });
        firsts
            .filter(|(length, (key, _))| key.as_ref().len() == *length)
            .map(|(length, (_, value))| (length, value))
    }

    /// Whether some key starts with `text`.
    pub fn extends(&self, text: &[u8]) -> bool {
        let next = self.0.partition_point(|(key, _)| key.as_ref() < text);
        self.0
            .get(next)
            .is_some_and(|(key, _)| key.as_ref().starts_with(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_found_at_the_start_of_a_text_only() {
        let set = Prefixes::new([
            ("abc", 1),
            ("", 2),
            ("a", 3),
            ("abd", 4),
            ("a", 5),
            ("b", 6),
        ]);
        assert_eq!(Vec::from_iter(set.of(b"abcd")), [(1, &3), (3, &1)]);
        assert_eq!(set.of(b"cab").count(), 0);
        assert!(set.extends(b"ab"));
        assert!(!set.extends(b"abcd"));
    }
}
