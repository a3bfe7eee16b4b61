//! The engine's door to the models themselves. A name of `None` means the default model.

use std::time::Duration;

use tokio::sync::{Semaphore, oneshot, watch};

use super::blocking::off_task;
use super::loader::{self, Catalog};
use super::{Engine, scheduler};
use crate::api::{Code, Description, Error, Listed, PullProgress};
use crate::library::{ModelName, Progress, PullTerms};

const MAX_PULLS: usize = 4;

impl Engine {
    pub async fn models(&self) -> Result<Vec<Listed>, Error> {
        self.consult(Catalog::list).await
    }

    /// The names of the models that are loaded, or on their way to that.
    pub async fn models_held(&self) -> Result<Vec<String>, Error> {
        self.loader().ask(super::loader::Message::Held).await
    }

    pub async fn model(&self, name: Option<String>) -> Result<Listed, Error> {
        self.consult(move |catalog| catalog.find(name.as_deref()))
            .await
    }

    pub async fn describe(&self, name: Option<String>) -> Result<Description, Error> {
        self.consult(move |catalog| catalog.describe(name.as_deref()))
            .await
    }

    /// Keeps the model's cards from sleeping for `time`, in place of what was asked before.
    pub async fn keep_awake(&self, name: Option<String>, time: Duration) -> Result<(), Error> {
        let name = self.model(name).await?.full_name;
        self.scheduler()
            .send(scheduler::Message::KeepAwake(name, time));
        Ok(())
    }

    /// Fetches a model unless it is there. A download goes on when its caller has left.
    pub async fn pull(
        &self,
        name: String,
        progress: watch::Sender<PullProgress>,
    ) -> Result<(), Error> {
        let Some(name) = self.consult(move |it| it.missing(&name)).await? else {
            return Ok(());
        };
        let report = move |news: Progress| {
            if let Progress::Working {
                task,
                file,
                done,
                total,
            } = news
            {
                let activity = format!("{task} {file}");
                progress.send_replace(PullProgress {
                    activity,
                    done,
                    total,
                });
            }
        };
        self.download(name, PullTerms::default(), report)
            .await
            .map(drop)
    }

    /// Fetches a model, or brings it up to date, and gives its full name.
    pub(super) async fn download(
        &self,
        name: ModelName,
        terms: PullTerms,
        report: impl FnMut(Progress) + Send + 'static,
    ) -> Result<String, Error> {
        static PULLS: Semaphore = Semaphore::const_new(MAX_PULLS);

        let place = PULLS.try_acquire().map_err(|_| {
            let message =
                format!("{MAX_PULLS} models are being pulled. Ask again when one has arrived.");
            Error::new(Code::Busy, message)
        })?;
        let (catalog, (reply, outcome)) = (self.catalog(), oneshot::channel());
        let loader = self.loader().clone();
        // It may take hours, and requests need the runtime's few blocking threads.
        let thread = std::thread::Builder::new().spawn(move || {
            let pulled = catalog.pull(&name, &terms, report);
            drop(place);
            if pulled.is_ok() {
                loader.send(loader::Message::LibraryChanged);
            }
            let _ = reply.send(pulled);
        });
        thread.map_err(|_| Error::interrupted())?;
        tokio::select! {
            outcome = outcome => outcome.map_err(|_| Error::interrupted())?,
            () = self.stopping() => Err(Error::interrupted()),
        }
    }

    pub(super) async fn consult<T: Send + 'static>(
        &self,
        question: impl FnOnce(&Catalog) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let catalog = self.catalog();
        off_task(move || question(&catalog)).await?
    }
}
