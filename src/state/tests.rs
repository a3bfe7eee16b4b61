use super::*;

const MODEL: ModelId = ModelId(1);
const PAGE: StateSizes = StateSizes {
    lasting: 4096,
    sliding: 0,
    window: 0,
    snapshot: 0,
};

fn store(pages: u64) -> Store {
    let mut store = Store::new(pages * PAGE.lasting as u64);
    store.open(MODEL, PAGE);
    store
}

fn stride(tokens: usize) -> Stride<'static> {
    Stride {
        tokens,
        ..Stride::default()
    }
}

fn tokens(first: u32, count: usize) -> Vec<u32> {
    (first..).take(count).collect()
}

/// Computes what is not cached, and gives the sequence with how much was.
fn compute(store: &mut Store, model: ModelId, tokens: &[u32]) -> (Sequence, usize) {
    let mut sequence = Sequence::new(model);
    store.catch_up(&mut sequence, &tokens[..tokens.len() - 1]);
    let cached = sequence.length();
    assert!(store.reserve(&mut sequence, stride(tokens.len() - cached)));
    store.commit(&mut sequence, tokens, &[]);
    (sequence, cached)
}

fn ask(store: &mut Store, model: ModelId, tokens: &[u32]) -> usize {
    let (mut sequence, cached) = compute(store, model, tokens);
    store.release(&mut sequence);
    cached
}

#[test]
fn a_prefix_is_reused_to_the_token() {
    let mut store = store(16);
    assert_eq!(ask(&mut store, MODEL, &tokens(0, 100)), 0);
    assert_eq!(
        ask(
            &mut store,
            MODEL,
            &[tokens(0, 45), tokens(900, 30)].concat()
        ),
        45
    );
    assert_eq!(ask(&mut store, MODEL, &tokens(0, 120)), 100);
}

#[test]
fn a_twin_of_a_page_does_not_hide_what_follows_it() {
    let mut store = store(16);
    ask(&mut store, MODEL, &tokens(0, 200));
    assert_eq!(ask(&mut store, MODEL, &tokens(0, 64)), 63);
    assert_eq!(ask(&mut store, MODEL, &tokens(0, 200)), 199);
}

#[test]
fn a_part_filled_page_has_one_writer() {
    let mut store = store(16);
    let (mut first, _) = compute(&mut store, MODEL, &tokens(0, 10));
    let mut second = Sequence::new(MODEL);
    store.catch_up(&mut second, &tokens(0, 10));
    let shared = first.pages()[0];
    assert_eq!(second.pages(), [shared]);

    assert!(store.reserve(&mut first, stride(1)) && store.reserve(&mut second, stride(1)));
    assert_eq!((first.pages(), first.copy_from()), (&[shared][..], None));
    assert_eq!(second.copy_from(), Some(shared));
    assert_ne!(second.pages(), [shared]);
}

#[test]
fn the_stalest_pages_go_first_from_the_end_whatever_their_model() {
    let (mut store, other) = (store(5), ModelId(2));
    store.open(other, PAGE);
    ask(&mut store, MODEL, &tokens(0, 64));
    ask(&mut store, MODEL, &tokens(1000, 64));
    ask(&mut store, other, &tokens(0, 64));
    assert_eq!(
        store
            .take_freed()
            .iter()
            .map(|(model, _)| *model)
            .collect::<Vec<_>>(),
        [MODEL]
    );

    for (first, expected) in [(0, 32), (1000, 64)] {
        let mut sequence = Sequence::new(MODEL);
        store.catch_up(&mut sequence, &tokens(first, 64));
        assert_eq!(sequence.length(), expected);
    }
}

#[test]
fn held_pages_are_never_evicted() {
    let mut store = store(3);
    let (mut held, _) = compute(&mut store, MODEL, &tokens(0, 64));
    let mut late = Sequence::new(MODEL);
    assert!(!store.reserve(&mut late, stride(64)));
    assert!(late.pages().is_empty());
    store.release(&mut held);
    assert!(store.reserve(&mut late, stride(64)));
}

#[test]
fn pages_that_a_lost_worker_could_write_wait_until_it_is_reaped() {
    let mut store = store(8);
    let (mut sequence, _) = compute(&mut store, MODEL, &tokens(0, 10));
    assert!(store.reserve(&mut sequence, stride(40)));
    let exposed = sequence.pages().to_vec();
    store.abandon(&mut sequence, Some(Generation(1)));

    assert!(store.reserve(&mut sequence, stride(40)));
    assert_eq!(sequence.copy_from(), Some(exposed[0]));
    assert!(sequence.pages().iter().all(|page| !exposed.contains(page)));
    assert!(store.take_freed().is_empty());
    store.reaped(Generation(1));
    assert_eq!(store.take_freed(), [(MODEL, Part::Page(exposed[1]))]);
}

#[test]
fn what_is_lent_is_not_evicted() {
    let mut store = store(4);
    ask(&mut store, MODEL, &tokens(0, 96));
    let loan = store.lend(MODEL, &tokens(0, 96)).unwrap();
    let mut other = Sequence::new(MODEL);
    assert!(!store.reserve(&mut other, stride(64)));
    store.take_back(loan, false);
    assert!(store.reserve(&mut other, stride(64)));
}

#[test]
fn what_a_card_made_is_lent_only_once_the_card_has_passed() {
    let (mut store, card) = (store(16), "cuda:0".parse().unwrap());
    let (mut sequence, _) = compute(&mut store, MODEL, &tokens(0, 64));
    for (length, cards) in [(96, &[card][..]), (128, &[])] {
        assert!(store.reserve(&mut sequence, stride(32)));
        store.commit(&mut sequence, &tokens(0, length), cards);
    }
    let lent = |store: &mut Store| store.lend(MODEL, &tokens(0, 128)).unwrap().prefix;
    assert_eq!(lent(&mut store).tokens.len(), 64);
    store.vouch_for(card);
    assert_eq!(lent(&mut store).tokens.len(), 128);
}
