//! What comes before reading: whether the deployment's oplog goes on from ours, and which collections are mirrored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bson::{Bson, doc};

use super::changes::{Changes, Event};
use super::failure::RolledOff;
use super::server::{Facts, Listed, time_of, uuid_text};
use super::{Collection, Mongo, Progress, Session, State, copy, route};
use crate::model::Engine;
use crate::source::database::{Cursor, Entries, Outbox, Place, load_catalog};

const SEARCH_WAIT: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Chosen {
    pub wanted: Vec<Listed>,
    /// Each with the reason.
    left_out: BTreeMap<String, String>,
    hidden: Vec<(String, String)>,
    /// Two collections that would have one folder.
    clash: Option<String>,
}

impl Mongo {
    pub(super) async fn choose(&self, state: &State) -> Result<Chosen> {
        let (mut chosen, mut folders) = (Chosen::default(), BTreeMap::new());
        for known in state.tables.iter().filter(|known| known.copy != Progress::Unwanted) {
            let folder = (self.settings.folders)(&route(&known.db, &known.name))?;
            folders.extend(folder.zip(Some(format!("{}.{}", known.db, known.name))));
        }
        for found in self.server.collections().await? {
            let name = format!("{}.{}", found.db, found.name);
            let Some(folder) = (self.settings.folders)(&route(&found.db, &found.name))? else {
                chosen.hidden.push((found.db, found.name));
                continue;
            };
            if found.kind != "collection" {
                let kind = found.kind.replace("timeseries", "time series");
                chosen.left_out.insert(name, format!("it is a {kind}, which has no change stream"));
                continue;
            }
            let holder = folders.entry(folder).or_insert_with(|| name.clone());
            if *holder == name {
                chosen.wanted.push(found);
                continue;
            }
            let why = format!(
                "{holder} and {name} would go into one table; put {{db}} and {{table}} in the path, or choose with --include"
            );
            chosen.clash = chosen.clash.or(state.tables.is_empty().then(|| why.clone()));
            chosen.left_out.insert(name, why);
        }
        Ok(chosen)
    }

    /// Fails if the options cannot be what the user meant.
    pub(super) fn check_choice(&self, chosen: &Chosen, is_first: bool) -> Result<()> {
        if let Some(clash) = &chosen.clash {
            bail!("{clash}");
        }
        let name = &self.server.name;
        ensure!(
            !is_first || !chosen.wanted.is_empty() || chosen.hidden.is_empty(),
            "--include or --exclude leaves out every collection of {name}; a pattern is written as 'orders' or 'shop.*'"
        );
        // MongoDB takes any name for a database, so a mistyped one would be followed for ever.
        ensure!(
            !is_first || !chosen.wanted.is_empty(),
            "{name} has no collection to mirror; check the database's name, and its letter case"
        );
        let mut patterns = self.settings.resync.iter();
        match patterns.find(|pattern| chosen.wanted.iter().all(|it| !pattern.matches(&route(&it.db, &it.name)))) {
            Some(pattern) if !chosen.wanted.is_empty() => {
                bail!("--resync {pattern} matches no mirrored collection; write it as 'orders' or 'shop.orders'")
            }
            _ => Ok(()),
        }
    }

    /// Why reading cannot go on from the cursor, if it cannot. Also shows that the user may watch.
    async fn loss(&self, facts: &Facts, state: &State, place: &Place, chosen: &Chosen) -> Result<Option<String>> {
        let (server, at) = (&self.server, time_of(place.position));
        let now = server.now().await?;
        let open = |from: Place, filter| Changes::open(server, facts, from, filter, SEARCH_WAIT);
        if place.position == 0 {
            return open(Place { position: now, ..Place::default() }, None).await.map(|_| None);
        }
        ensure!(
            state.db == server.db,
            "the pipeline mirrors {}, and the URL names {}; correct it, or give this one another --name",
            state.db.as_deref().unwrap_or("every database"),
            server.db.as_deref().unwrap_or("none")
        );
        let another = "the deployment is not the one that has been mirrored, or has been restored from a dump";
        if state.replica_set.as_ref().zip(server.replica_set_id().await).is_some_and(|(known, id)| *known != id) {
            return Ok(Some(another.to_owned()));
        }
        if place.position > now {
            let [ours, theirs] = [place.position, now].map(|position| Engine::Mongo.spell(position));
            return Ok(Some(format!(
                "the tables are at {ours}, and the server only at {theirs}, so it has been restored"
            )));
        }
        let known = Vec::from_iter(state.tables.iter().filter_map(|collection| collection.uuid.as_ref()));
        let search = async {
            let from = Place { position: place.position, ..Place::default() };
            if facts.is_documentdb {
                return open(place.clone(), None).await?.probe().await.map(|()| None);
            }
            let is_first_past = |_: &Event, met: &Place| (met >= place).then_some(met == place);
            if place.changes == 0 {
                open(from.clone(), None).await?.probe().await?;
            } else if !open(from.clone(), None).await?.search(place.position + 1, is_first_past).await? {
                return Ok(Some(format!(
                    "the oplog lacks the change of {at} that the tables end with, so the server has been restored"
                )));
            }
            let listed = server.collections().await?;
            if known.is_empty() || listed.iter().any(|found| found.uuid.as_ref().is_some_and(|it| known.contains(&it)))
            {
                return Ok(None);
            }
            // Every collection has been dropped since, unless the stream knows nothing of that.
            let is_of_known = |event: &Event, _: &Place| {
                let uuid = event.uuid.and_then(|uuid| uuid_text(&Bson::try_from(uuid).ok()?));
                let is_replaced = event.to.is_some_and(|to| state.tables.iter().any(|it| (&*it.db, &*it.name) == to));
                (is_replaced || uuid.is_some_and(|uuid| known.contains(&&uuid))).then_some(true)
            };
            let filter = doc! {"operationType": {"$in": ["drop", "rename", "reshardCollection", "invalidate"]}};
            let is_explained = open(from, Some(filter)).await?.search(server.now().await?, is_of_known).await?;
            anyhow::Ok((!is_explained && !chosen.wanted.is_empty()).then(|| another.to_owned()))
        };
        match search.await {
            Err(error) if error.is::<RolledOff>() => {
                Ok(Some(format!("the oplog no longer reaches back to {at}, where the tables are, so changes are lost")))
            }
            outcome => outcome,
        }
    }

    fn accept(&self, loss: &str, state: &State, chosen: &Chosen) -> Result<()> {
        let is_asked = !self.settings.resync.is_empty() && state.resync_id != self.settings.resync_id;
        let takes_all = chosen.wanted.iter().all(|it| self.settings.is_resynced(&route(&it.db, &it.name)));
        self.settings.accept_loss(loss, is_asked && takes_all)
    }

    pub(super) async fn check_all(&self, cursor: &Cursor) -> Result<String> {
        let facts = self.server.facts().await?;
        let state: State = load_catalog(&self.settings.store, cursor).await?.unwrap_or_default();
        let chosen = self.choose(&state).await?;
        if let Some(loss) = self.loss(&facts, &state, &cursor.place, &chosen).await? {
            self.accept(&loss, &state, &chosen)?;
        }
        chosen.left_out.iter().for_each(|(name, why)| tracing::warn!("{name} is left out: {why}"));
        self.check_choice(&chosen, cursor.log == 0)?;
        for found in &chosen.wanted {
            self.server.split(&found.db, &found.name, usize::MAX).await?;
            copy::first(&self.server, found, 1).await?;
        }
        let window = self.server.window(self.server.now().await?).await.map(|it| Duration::from_secs(it.as_secs()));
        let window = window.map_or("may not be read, which needs the role read on local".to_owned(), |window| {
            format!("is about {}", humantime::format_duration(window))
        });
        let (wanted, left_out) = (chosen.wanted.len(), chosen.left_out.len());
        Ok(format!(
            "{}; collections to mirror: {wanted}, left out: {left_out}; the oplog's window {window}",
            self.server.name
        ))
    }
}

impl<'a> Session<'a> {
    pub(super) async fn start(source: &'a Mongo, outbox: &'a mut Outbox) -> Result<Self> {
        let (server, settings) = (&source.server, &source.settings);
        let facts = server.facts().await?;
        outbox.connected(copy::rereader(server.clone(), facts.clone(), settings.world.clone()));
        let saved: State = load_catalog(&settings.store, &outbox.cursor).await?.unwrap_or_default();
        let (chosen, is_first) = (source.choose(&saved).await?, outbox.cursor.log == 0);
        source.check_choice(&chosen, is_first)?;
        let loss = source.loss(&facts, &saved, &outbox.cursor.place, &chosen).await?;
        if let Some(loss) = &loss {
            outbox.make_sure_of_cursor().await;
            source.accept(loss, &saved, &chosen)?;
        }
        let (state, now) = (saved.clone(), server.now().await?);
        let (relations, hidden, window) = Default::default();
        let mut session = Self { source, facts, outbox, state, saved, relations, hidden, looked: 0, window };
        session.take_in_mark();
        let Self { outbox, state, .. } = &mut session;
        if is_first || loss.is_some() {
            outbox.barrier().await;
            (outbox.cursor.log, outbox.cursor.time) = (outbox.new_id(), settings.world.now());
            outbox.cursor.place = Place { position: now, ..Place::default() };
            state.tables.iter_mut().for_each(|collection| (collection.until, collection.uuid) = (0, None));
            state.tables.iter_mut().for_each(Collection::copy_again);
        }
        if std::mem::replace(&mut state.resync_id, settings.resync_id) != settings.resync_id {
            let asked = state.tables.iter_mut().filter(|it| settings.is_resynced(&route(&it.db, &it.name)));
            asked.for_each(Collection::copy_again);
        }
        let known = state.replica_set.take().filter(|_| loss.is_none());
        (state.db, state.replica_set) = (server.db.clone(), server.replica_set_id().await.or(known));
        if settings.drains {
            source.end.get_or_init(|| now);
        }
        session.look().await?;
        session.watch_oplog(now).await;
        Ok(session)
    }

    /// Follows the collections that have come and gone. All that was read before must have been sent.
    pub(super) async fn look(&mut self) -> Result<()> {
        let (source, looked) = (self.source, self.source.server.now().await?);
        let Chosen { wanted, left_out, hidden, .. } = source.choose(&self.state).await?;
        let mut listed =
            BTreeMap::from_iter(wanted.into_iter().map(|found| ((found.db.clone(), found.name.clone()), found)));
        for known in &mut self.state.tables {
            let found = listed.remove(&(known.db.clone(), known.name.clone()));
            if (source.settings.folders)(&route(&known.db, &known.name))?.is_none() {
                (known.copy, known.plan) = (Progress::Unwanted, None);
            } else if known.copy == Progress::Unwanted
                && !left_out.contains_key(&format!("{}.{}", known.db, known.name))
            {
                known.copy_again();
            }
            (known.uuid, known.is_capped) = found.map_or((None, false), |found| (found.uuid, found.is_capped));
        }
        let new = |Listed { db, name, uuid, is_capped, .. }| Collection {
            db,
            name,
            uuid,
            is_capped,
            ..Collection::default()
        };
        self.state.tables.extend(listed.into_values().map(new));
        let added = self.state.tables.iter().skip(self.relations.len());
        self.relations.extend(added.map(|collection| Arc::new(collection.relation(&self.facts))));
        left_out.iter().for_each(|(name, why)| self.outbox.warn_once(format!("{name} is left out: {why}")));
        source.settings.meter.update(|health| health.tables_left_out = Some(left_out.len() as u64));
        (self.state.left_out, self.hidden, self.looked) = (left_out, hidden, looked);
        // A copy that is due stores the state itself.
        if self.has_copies() { Ok(()) } else { self.store().await }
    }

    /// Has the next commit record the state, if it has changed.
    pub(super) async fn store(&mut self) -> Result<()> {
        if self.save().await? {
            self.outbox.send(Entries::default()).await;
        }
        Ok(())
    }

    /// It counts from the next batch on. False if there was no need.
    pub(super) async fn save(&mut self) -> Result<bool> {
        let has_changed = self.state != self.saved;
        if has_changed {
            self.outbox.save(&self.state).await?;
            self.outbox.cursor.mark = Default::default();
            self.saved.clone_from(&self.state);
        }
        Ok(has_changed)
    }

    pub(super) async fn watch_oplog(&mut self, now: i64) {
        self.window = self.source.server.window(now).await;
        self.outbox.cursor.retained = self.window.map_or(0, |window| window.as_secs() as i64);
        let lag = time_of(now).since(time_of(*self.outbox.stored.borrow()));
        let left = self
            .window
            .map(|window| window.saturating_sub(if *self.outbox.stored.borrow() > 0 { lag } else { Duration::ZERO }));
        self.source.settings.meter.update(|health| health.oplog_left = left);
    }
}
