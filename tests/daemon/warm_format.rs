//! The warm start's files, read by `docs/warm-start.md` alone. Releases in the field have written such
//! files, so a change that fails here needs a new version, as that page says under "Upgrades".

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use half::f16;
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use crate::families::{self, WINDOW};
use crate::tiny::{Tiny, words};
use crate::warm_start::{Machine, cached, raw};

const TOKENS: usize = 299;
const LASTING: u32 = 0;
const SLIDING: u32 = 1;
const SNAPSHOT: u32 = 2;

struct Fields<'a>(std::slice::Iter<'a, u8>);

impl Fields<'_> {
    fn byte(&mut self) -> u8 {
        *self.0.next().unwrap()
    }

    fn number(&mut self) -> u128 {
        match self.byte() {
            last @ ..0x80 => last.into(),
            more => u128::from(more & 0x7f) | self.number() << 7,
        }
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> T) -> Vec<T> {
        (0..self.number()).map(|_| item(self)).collect()
    }
}

/// A state folder with one prompt in it.
struct Saved {
    machine: Machine,
    name: u128,
    recipe: u128,
    contents: u128,
    path: Vec<u8>,
    tokens: Vec<u32>,
    starts: Vec<usize>,
    files: Vec<(u128, u128)>,
}

fn header(name: u128, contents: &[u8]) -> Vec<u8> {
    let checksum = xxh3_64_with_seed(contents, name as u64);
    [&b"PLWARM\x01\0"[..], &checksum.to_le_bytes()].concat()
}

fn file(machine: &Machine, name: u128, ending: &str) -> PathBuf {
    machine.0.path(&format!("state/warm/{name:032x}.{ending}"))
}

fn read(machine: &Machine, name: u128, ending: &str) -> Vec<u8> {
    let mut start = fs::read(file(machine, name, ending)).unwrap();
    let contents = start.split_off(16);
    assert_eq!(start, header(name, &contents));
    contents
}

fn link(before: u128, words: &[u32]) -> u128 {
    let words = words.iter().flat_map(|word| word.to_le_bytes());
    xxh3_128(&Vec::from_iter(
        before.to_le_bytes().into_iter().chain(words),
    ))
}

impl Saved {
    fn by(model: &Tiny, arguments: &[&str]) -> Self {
        let (machine, request) = (Machine::new(model), raw(0, TOKENS + 1));
        machine.live(arguments, &[&request, &request]);
        let [record] = &machine.files(".prefix")[..] else {
            panic!("not one record");
        };
        let name = u128::from_str_radix(record.file_stem().unwrap().to_str().unwrap(), 16).unwrap();
        let bytes = read(&machine, name, "prefix");
        let mut fields = Fields(bytes.iter());
        let (recipe, contents) = (fields.number(), fields.number());
        let (path, _stamp) = (fields.list(Fields::byte), fields.number());
        let saved = Self {
            tokens: fields.list(|it| it.number() as u32),
            starts: fields.list(|it| it.number() as usize),
            files: fields.list(|it| (it.number(), it.number())),
            machine,
            name,
            recipe,
            contents,
            path,
        };
        assert_eq!(fields.0.len(), 0);
        saved
    }

    fn up_to(&self, end: usize) -> u128 {
        let maker = [self.recipe, self.contents].map(u128::to_le_bytes);
        let (pages, rest) = self.tokens[..end].split_at(end / 32 * 32);
        link(pages.chunks(32).fold(xxh3_128(&maker.concat()), link), rest)
    }

    fn piece(&self, kind: u32, end: usize) -> u128 {
        link(self.up_to(end), &[kind])
    }

    /// Sums of a piece's values under four patterns of signs, over its norm. Rounding hardly moves
    /// them, and other places for the same values give others, spread by about 1.
    fn fingerprint(&self, kind: u32, end: usize) -> [f32; 4] {
        let bytes = read(&self.machine, self.piece(kind, end), "state");
        let values = match kind {
            SNAPSHOT => Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)),
            _ => (bytes.as_chunks().0.iter())
                .map(|it| f16::from_le_bytes(*it).to_f32())
                .collect(),
        };
        let norm = values.iter().map(|it| it * it).sum::<f32>().sqrt();
        [0, 1, 2, 3].map(|seed| {
            let is_negated = |index: u32| xxh3_64_with_seed(&index.to_le_bytes(), seed) & 1 == 1;
            let signed = (values.iter().zip(0..))
                .map(|(value, index)| if is_negated(index) { -value } else { *value });
            signed.sum::<f32>() / norm
        })
    }
}

#[test]
fn the_files_are_as_the_manual_describes_them() {
    for (model, extra) in [
        (Tiny::babbling(), None),
        (families::sliding(), Some(SLIDING)),
        (families::recurrent(), Some(SNAPSHOT)),
    ] {
        let saved = Saved::by(&model, &[]);
        let machine = &saved.machine;
        assert_eq!(saved.contents, xxh3_128(&model.bytes()));
        let path = machine.0.path("tiny.gguf");
        assert_eq!(saved.path, path.as_os_str().as_encoded_bytes());
        assert_eq!(saved.tokens, words(0, TOKENS));
        assert_eq!(saved.starts.last(), extra.map(|_| &TOKENS));
        assert_eq!(saved.name, saved.up_to(TOKENS));

        let of_page = |kind, page: usize| saved.piece(kind, TOKENS.min(32 * page + 32));
        let mut pieces = BTreeSet::from_iter((0..10).map(|page| of_page(LASTING, page)));
        for &start in &saved.starts {
            let window = (start + 1).saturating_sub(WINDOW) / 32..start.div_ceil(32);
            match extra {
                Some(SLIDING) => pieces.extend(window.map(|page| of_page(SLIDING, page))),
                _ => pieces.extend([saved.piece(SNAPSHOT, start)]),
            }
        }
        let all = pieces.iter().map(|name| (*name, "state"));
        let sizes = all.chain([(saved.name, "prefix")]).map(|(name, ending)| {
            let length = 16 + read(machine, name, ending).len() as u128;
            (name, length.next_multiple_of(4096))
        });
        assert_eq!(saved.files, Vec::from_iter(BTreeMap::from_iter(sizes)));
        assert_eq!(machine.files("").len(), saved.files.len() + 1);

        let wear = read(machine, 0, "wear");
        let mut wear = Fields(wear.iter());
        let today = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 86_400;
        assert!(wear.number().abs_diff(today.into()) <= 1);
        let written: u128 = saved.files.iter().map(|it| it.1).sum();
        assert_eq!((wear.number(), wear.0.len()), (written, 0));
    }
}

/// The figures are a record of what version 1 of the state holds, and must last as long as it does.
#[test]
fn pieces_hold_what_they_did_in_earlier_releases_to_rounding() {
    for (model, kind, end, pinned) in [
        (Tiny::babbling(), LASTING, 32, [-0.50, 0.54, -1.49, 0.16]),
        (
            families::sliding(),
            SLIDING,
            288,
            [-1.71, -0.34, -0.50, -0.90],
        ),
        (
            families::recurrent(),
            SNAPSHOT,
            TOKENS,
            [1.15, -0.48, 0.77, 0.34],
        ),
    ] {
        let found = Saved::by(&model, &[]).fingerprint(kind, end);
        assert!(
            (found.iter().zip(pinned)).all(|(found, pinned)| (found - pinned).abs() < 0.2),
            "Pieces of kind {kind} have changed, to {found:?}. Raise STATE_VERSION, and pin these."
        );
    }
}

#[test]
fn another_kernel_set_uses_the_copy_and_another_recipe_drops_it() {
    let saved = Saved::by(&Tiny::babbling(), &["--set", "cpu.kernels=portable"]);
    let (machine, request) = (&saved.machine, raw(0, TOKENS + 1));
    assert_eq!(cached(&machine.live(&[], &[&request]).0), TOKENS as u64);

    let mut record = read(machine, saved.name, "prefix");
    record[0] ^= 1;
    let bytes = [header(saved.name, &record), record].concat();
    fs::write(file(machine, saved.name, "prefix"), bytes).unwrap();
    let (done, log) = machine.live(&[], &[&request]);
    assert_eq!(cached(&done), 0);
    assert!(log.contains("another version of Pilotlight"), "{log}");
    assert!(machine.files(".state").is_empty());
}
