//! Steps that are recorded as graphs, and which of them a stage keeps.

use std::rc::Rc;

use super::Error;
use super::driver::{Context, Graph};
use super::host_experts::{HostExperts, Piece};
use super::tables::Shape;

/// NVIDIA's driver keeps a megabyte or two on the card for each, out of placement's margin.
const MAX_GRAPHS: usize = 128;
/// More shapes than this are seldom in use together.
const MAX_RECORDINGS: usize = 16;

/// A step as graphs. There is only the last if no experts are on the host.
pub struct Recording {
    pieces: Vec<Piece>,
    last: Box<dyn Graph>,
}

impl Recording {
    /// Records what `work` queues, instead of running it.
    pub fn of(
        context: &Rc<Context>,
        host: Option<&HostExperts>,
        work: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let (pieces, last) = match host {
            Some(host) => host.cutting(|| context.capture(work)),
            None => (Vec::new(), context.capture(work)),
        };
        last.map(|last| Self { pieces, last })
    }

    /// Returns once the last graph is queued.
    ///
    /// # Safety
    /// As for [`Graph::launch`], and `host` must be what it was recorded with.
    pub unsafe fn launch(&self, host: Option<&HostExperts>) -> Result<(), Error> {
        for (graph, pause) in &self.pieces {
            // SAFETY: the caller vouches for it.
            unsafe { graph.launch() }?;
            host.map_or(Ok(()), |host| host.pause(*pause))?;
        }
        // SAFETY: as above.
        unsafe { self.last.launch() }
    }
}

/// What the cache must know of a recording.
pub trait Graphs {
    fn graphs(&self) -> usize;
}

impl Graphs for Recording {
    fn graphs(&self) -> usize {
        self.pieces.len() + 1
    }
}

/// A stage's recordings. The latest stays even if it alone has too many graphs.
pub struct Recordings<T = Recording> {
    /// The most recently used is last.
    kept: Vec<(Shape, T)>,
}

impl<T> Default for Recordings<T> {
    fn default() -> Self {
        Self { kept: Vec::new() }
    }
}

impl<T: Graphs> Recordings<T> {
    /// Gives none, and drops all, if the card has no memory to record. The step can run without.
    pub fn get_or_record(
        &mut self,
        shape: Shape,
        record: impl FnOnce() -> Result<T, Error>,
    ) -> Result<Option<&T>, Error> {
        if let Some(index) = self.kept.iter().position(|(known, _)| *known == shape) {
            self.kept[index..].rotate_left(1);
        } else {
            self.make_room();
            match record() {
                Ok(recording) => self.kept.push((shape, recording)),
                Err(error) if error.is_out_of_memory() => self.kept.clear(),
                Err(error) => return Err(error),
            }
        }
        Ok(self.kept.last().map(|(_, recording)| recording))
    }

    /// For one more. A stage's steps are all cut at the same places, so it will be like the others.
    fn make_room(&mut self) {
        if let Some((_, latest)) = self.kept.last() {
            let most = (MAX_GRAPHS / latest.graphs()).clamp(1, MAX_RECORDINGS);
            self.kept
                .drain(..(self.kept.len() + 1).saturating_sub(most));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Graphs for usize {
        fn graphs(&self) -> usize {
            *self
        }
    }

    fn shape(runs: usize) -> Shape {
        Shape {
            tokens: runs,
            outputs: runs,
            runs,
            singles: runs,
            spans: 0,
            longest: 0,
            furthest: 0,
        }
    }

    /// After steps of these many runs, each of `graphs`.
    fn after(runs: impl IntoIterator<Item = usize>, graphs: usize) -> Recordings<usize> {
        let mut cache = Recordings::default();
        for runs in runs {
            assert_eq!(
                cache.get_or_record(shape(runs), || Ok(graphs)),
                Ok(Some(&graphs))
            );
            let total: usize = cache.kept.iter().map(|(_, graphs)| graphs).sum();
            assert!(total <= MAX_GRAPHS.max(graphs), "{total} graphs");
        }
        cache
    }

    fn kept(cache: &Recordings<usize>) -> Vec<usize> {
        cache.kept.iter().map(|(shape, _)| shape.runs).collect()
    }

    fn failure(code: u32) -> Error {
        Error::Cuda(crate::cuda::Error::Call {
            call: "cuGraphInstantiateWithFlags".into(),
            code,
            text: String::new(),
        })
    }

    #[test]
    fn graphs_are_bounded_and_the_latest_recording_stays() {
        for (graphs, oldest) in [(1, 5), (35, 18), (55, 19), (64, 19), (65, 20), (200, 20)] {
            assert_eq!(kept(&after(1..=20, graphs)), Vec::from_iter(oldest..=20));
        }
    }

    #[test]
    fn the_least_recently_used_goes_first() {
        assert_eq!(kept(&after([1, 2, 3, 1, 4], 35)), [3, 1, 4]);
    }

    #[test]
    fn a_lack_of_memory_drops_all_and_is_no_error() {
        let mut cache = after([1, 2], 35);
        assert_eq!(
            cache.get_or_record(shape(1), || Err(failure(2))),
            Ok(Some(&35))
        );
        assert_eq!(
            cache.get_or_record(shape(3), || Err(failure(719))),
            Err(failure(719))
        );
        assert_eq!(cache.get_or_record(shape(3), || Err(failure(2))), Ok(None));
        assert!(cache.kept.is_empty());
        assert_eq!(cache.get_or_record(shape(3), || Ok(35)), Ok(Some(&35)));
    }
}
