//! What comes before reading: the server's settings, the slot and the publication, and whether its log goes on from
//! ours.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use postgres_protocol::escape::escape_identifier;

use super::catalog::Catalog;
use super::server::{Connection, Facts, Identity, Slot};
use super::{Names, Postgres, Session, State, copy};
use crate::model::Engine;
use crate::source::database::{Cursor, Outbox, load_catalog};

const LOCK_ATTEMPTS: u32 = 40;

fn spell(position: i64) -> String {
    Engine::Postgres.spell(position)
}

/// What has been found of a server.
struct Survey {
    /// With the names that hold now.
    state: State,
    catalog: Catalog,
    slot: Option<Slot>,
    identity: Identity,
    /// Why reading cannot go on from the cursor.
    loss: Option<String>,
}

impl State {
    fn named(known: Option<&Self>, names: &Names) -> Self {
        let usual = || names.usual.clone();
        let first =
            || Self { slot: usual(), publication: usual(), made_slot: true, made_publication: true, ..Self::default() };
        let mut state = known.cloned().unwrap_or_else(first);
        if let Some(slot) = names.slot.as_ref().filter(|name| **name != state.slot) {
            (state.slot, state.made_slot) = (slot.clone(), false);
        }
        if let Some(publication) = names.publication.as_ref().filter(|name| **name != state.publication) {
            (state.publication, state.made_publication) = (publication.clone(), false);
        }
        state
    }

    /// Why the slot cannot give the changes from this position on.
    pub(super) fn gap(&self, slot: Option<&Slot>, position: i64) -> Option<String> {
        let name = &self.slot;
        match slot {
            None => Some(format!("the slot {name} is gone, and with it the changes since {}", spell(position))),
            Some(slot) if slot.is_lost => Some(format!(
                "the server has removed WAL that the slot {name} still needed, as max_slot_wal_keep_size or a time-out lets it"
            )),
            Some(slot) => slot.confirmed.filter(|confirmed| *confirmed > position).map(|confirmed| {
                format!(
                    "the slot {name} is at {}, and the tables only at {}, so another reader has taken the changes in \
                     between, or the tables have been put back",
                    spell(confirmed),
                    spell(position)
                )
            }),
        }
    }
}

/// The settings and rights that are missing, each with its cure.
fn problems(facts: &Facts, db: &str, state: &State, catalog: &Catalog, slot: Option<&Slot>) -> Vec<String> {
    let (user, db, name) =
        (escape_identifier(&facts.user), escape_identifier(db), escape_identifier(&state.publication));
    let setting = |name: &str, value: &str| match facts.is_rds {
        true => format!("set {name} to {value} in its parameter group, and reboot it"),
        false => format!("run, and then restart the server: ALTER SYSTEM SET {name} = {value}"),
    };
    let logical = if facts.is_rds { setting("rds.logical_replication", "1") } else { setting("wal_level", "logical") };
    let replicate = if facts.is_rds {
        format!("GRANT rds_replication TO {user}")
    } else {
        format!("ALTER ROLE {user} REPLICATION")
    };
    let (publication, slots) = (catalog.publication.as_ref(), 1 + i64::from(slot.is_none()));
    let has_partitions = catalog.tables.iter().any(|it| it.table.is_partitioned && it.table.membership.is_some());
    let all = [
        (facts.wal_level != "logical", format!("wal_level is {}; {logical}", facts.wal_level)),
        (!facts.may_replicate, format!("{user} may not replicate; run: {replicate}")),
        (
            facts.uses_iam_for_replication == Some(false),
            format!("IAM tokens are not accepted for replication; {}", setting("rds.iam_auth_for_replication", "1")),
        ),
        (facts.senders < 2, format!("max_wal_senders is below 2; {}", setting("max_wal_senders", "10"))),
        (
            facts.free_slots < slots,
            format!("a mirror needs a slot, and another while it copies; drop one, or {}", setting("max_replication_slots", "20")),
        ),
        (
            slot.is_some_and(|slot| !slot.is_usable),
            format!("the slot {} is of another database, or does not use pgoutput; name another with --slot", state.slot),
        ),
        (
            facts.is_standby && state.made_publication,
            "the server is a standby, where no publication can be made; use the primary, or make one there and pass --publication".to_owned(),
        ),
        (
            state.made_publication && publication.is_none() && !facts.may_create,
            format!("{user} may not make a publication; make one and pass --publication, or run: GRANT CREATE ON DATABASE {db} TO {user}"),
        ),
        (
            state.made_publication && publication.is_some_and(|it| !it.is_owned),
            format!("{user} does not own its publication; run: ALTER PUBLICATION {name} OWNER TO {user}"),
        ),
        (
            !state.made_publication && publication.is_none(),
            format!("there is no publication {name}; check --publication, or run: CREATE PUBLICATION {name} FOR TABLE ... WITH (publish_via_partition_root = true)"),
        ),
        (
            publication.is_some_and(|it| !it.is_complete),
            format!("the publication leaves some kinds of change out; run: ALTER PUBLICATION {name} SET (publish = 'insert, update, delete, truncate')"),
        ),
        (
            has_partitions && publication.is_some_and(|it| !it.uses_roots),
            format!("the publication gives partitions as tables of their own; run: ALTER PUBLICATION {name} SET (publish_via_partition_root = true)"),
        ),
    ];
    all.into_iter().filter_map(|(holds, words)| holds.then_some(words)).collect()
}

impl Postgres {
    fn refuse(&self, problems: &[String]) -> Result<()> {
        match problems {
            [] => Ok(()),
            [only] => bail!("cannot mirror {}: {only}", self.name),
            all => {
                all.iter().for_each(|problem| tracing::error!("{problem}"));
                bail!("cannot mirror {} until these {} things are put right", self.name, all.len())
            }
        }
    }

    /// Changes nothing. If it `is_strict`, a table that cannot be read for want of a right is a failure too.
    async fn survey(
        &self,
        connection: &dyn Connection,
        known: Option<&State>,
        cursor: &Cursor,
        is_strict: bool,
    ) -> Result<Survey> {
        let (facts, state) = (connection.facts().await?, State::named(known, &self.names));
        ensure!(
            facts.version >= 140_000,
            "{} is PostgreSQL {}, and a mirror needs 14 or later",
            self.name,
            facts.version / 10_000
        );
        let (catalog, slot) = (connection.catalog(&state.publication).await?, connection.slot(&state.slot).await?);
        let mut problems = problems(&facts, &self.db, &state, &catalog, slot.as_ref());
        if is_strict {
            problems.extend(self.choose(&catalog, &state)?.missing_rights);
        }
        self.refuse(&problems)?;
        let (identity, position) = (connection.identity().await?, cursor.place.position);
        let Some(known) = known else { return Ok(Survey { state, catalog, slot, identity, loss: None }) };
        ensure!(
            known.db == self.db,
            "the pipeline mirrors the database {:?}, and the URL names {:?}; correct it, or give this one another --name",
            known.db,
            self.db
        );
        let reached = known.tables.iter().map(|table| table.since).fold(position, i64::max);
        let loss = if identity.system != known.system {
            Some("the server is not the one that has been mirrored, or has been through a major upgrade".to_owned())
        } else if identity.timeline != known.timeline
            && connection.fork(identity.timeline, known.timeline).await?.is_none_or(|fork| fork < reached)
        {
            Some(format!(
                "the server has been restored or has failed over, and its log lacks changes before {} that the tables have",
                spell(reached)
            ))
        } else if identity.end < reached {
            Some(format!(
                "the server's log ends at {}, and the tables are at {}, so it has been restored",
                spell(identity.end),
                spell(reached)
            ))
        } else if catalog.publication.as_ref().is_none_or(|it| it.id != known.publication_id) {
            Some(format!("the publication {} is gone, or is not the one that has been read", state.publication))
        } else {
            state.gap(slot.as_ref(), position)
        };
        Ok(Survey { state, catalog, slot, identity, loss })
    }

    fn resyncs_all(&self, survey: &Survey) -> Result<bool> {
        let (settings, chosen) = (&self.settings, self.choose(&survey.catalog, &survey.state)?);
        let is_asked = !settings.resync.is_empty() && survey.state.resync_id != settings.resync_id;
        Ok(is_asked && chosen.tables.iter().all(|table| settings.is_resynced(&table.route(&self.db))))
    }

    pub(super) async fn check_all(&self, cursor: &Cursor) -> Result<String> {
        let (connection, known) = (self.server.connect().await?, load_catalog(&self.settings.store, cursor).await?);
        let survey = self.survey(&*connection, known.as_ref(), cursor, true).await?;
        if let Some(loss) = &survey.loss {
            self.settings.accept_loss(loss, self.resyncs_all(&survey)?)?;
        }
        let chosen = self.choose(&survey.catalog, &survey.state)?;
        chosen.left_out.iter().for_each(|(name, why)| tracing::warn!("{name} is left out: {why}"));
        chosen.check(self)?;
        let slot = match survey.slot.and_then(|slot| slot.retained_bytes) {
            Some(bytes) => format!("retains {} of WAL", bytesize::ByteSize(bytes.max(0) as u64)),
            None => "will be made".to_owned(),
        };
        let (tables, left_out) = (chosen.tables.len(), chosen.left_out.len());
        Ok(format!(
            "{}; tables to mirror: {tables}, left out: {left_out}; the slot {} {slot}",
            self.name, survey.state.slot
        ))
    }

    /// A few rows of each table, which needs no slot.
    pub(super) async fn sample(&self, connection: &dyn Connection, outbox: &mut Outbox) -> Result<()> {
        let known = load_catalog(&self.settings.store, &outbox.cursor).await?;
        let state = State::named(known.as_ref(), &self.names);
        let catalog = connection.catalog(&state.publication).await?;
        let chosen = self.choose(&catalog, &state)?;
        chosen.left_out.iter().for_each(|(name, why)| outbox.warn_once(format!("{name} is left out: {why}")));
        chosen.check(self)?;
        copy::sample(&*connection.snapshot(false).await?, &chosen.tables, (&self.db, catalog.end), outbox).await
    }

    /// Removes the slot and the publication, unless they are the user's. Says what it has done.
    pub async fn detach(&self, cursor: &Cursor) -> Result<Vec<String>> {
        let (connection, known) = (self.server.connect().await?, load_catalog(&self.settings.store, cursor).await?);
        let state = known.unwrap_or_else(|| State::named(None, &self.names));
        let (name, slot) = (&state.slot, connection.slot(&state.slot).await?.filter(|slot| slot.is_usable));
        ensure!(
            take_lock(&*connection, name).await?
                && slot.as_ref().is_none_or(|slot| !slot.is_active || !state.made_slot),
            "the slot {name} is being read; stop its pipeline first"
        );
        let mut done = Vec::new();
        if slot.is_some() && state.made_slot {
            connection.drop_slot(name).await?;
            done.push(format!("Removed the slot {name}."));
        } else if slot.is_some() {
            done.push(format!(
                "The slot {name} is your own, and retains WAL until you run: SELECT pg_drop_replication_slot('{name}')"
            ));
        }
        match connection.catalog(&state.publication).await?.publication {
            Some(_) if state.made_publication => {
                connection.drop_publication(&state.publication).await?;
                done.push(format!("Removed the publication {}.", state.publication));
            }
            Some(_) => done.push(format!("The publication {} is your own, and stays.", state.publication)),
            None => {}
        }
        Ok(done)
    }
}

/// A reader that has just ended may hold it for a moment longer.
async fn take_lock(connection: &dyn Connection, slot: &str) -> Result<bool> {
    for _ in 0..LOCK_ATTEMPTS {
        if connection.try_lock(slot).await? {
            return Ok(true);
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(false)
}

impl<'a> Session<'a> {
    pub(super) async fn start(
        source: &'a Postgres,
        connection: Arc<dyn Connection>,
        outbox: &'a mut Outbox,
    ) -> Result<Self> {
        let (settings, tables) = (&source.settings, Arc::default());
        outbox.connected(copy::rereader(source.server.clone(), source.name.clone(), &tables, settings.world.clone()));
        let known: Option<State> = load_catalog(&settings.store, &outbox.cursor).await?;
        let slot = State::named(known.as_ref(), &source.names).slot;
        if !take_lock(&*connection, &slot).await? {
            outbox.warn_once(format!("another worker is reading the slot {slot}; this one takes over when that ends"));
            while !take_lock(&*connection, &slot).await? {}
            match outbox.realign().await {}
        }
        let survey = source.survey(&*connection, known.as_ref(), &outbox.cursor, false).await?;
        if let Some(loss) = &survey.loss {
            outbox.make_sure_of_cursor().await;
            settings.accept_loss(loss, source.resyncs_all(&survey)?)?;
        }
        let Survey { mut state, catalog, slot, identity, loss } = survey;
        (state.db, state.system, state.timeline) = (source.db.clone(), identity.system, identity.timeline);
        let is_new = known.is_none() || loss.is_some();
        let chosen = source.choose(&catalog, &state)?;
        if is_new || !settings.resync.is_empty() {
            chosen.left_out.iter().for_each(|(name, why)| outbox.warn_once(format!("{name} is left out: {why}")));
            chosen.check(source)?;
        }
        if is_new {
            // A slot fails on the changes from before its publication.
            if catalog.publication.is_none() {
                connection.create_publication(&state.publication).await?;
            }
            if slot.as_ref().is_some_and(|slot| slot.is_lost) {
                connection.drop_slot(&state.slot).await?;
            }
            if slot.is_none_or(|slot| slot.is_lost) {
                connection.create_slot(&state.slot).await?;
                state.made_slot = true;
            }
            state.publication_id = connection.catalog(&state.publication).await?.publication.map_or(0, |it| it.id);
            state.tables.iter_mut().for_each(|table| table.copy_again());
            outbox.cursor = Cursor { log: outbox.new_id(), ..Cursor::default() };
        }
        if settings.drains && source.end.get().is_none() {
            let _ = source.end.set(connection.end().await?);
        }
        let seen = (outbox.cursor.log, catalog.end);
        let relations =
            state.tables.iter().map(|it| (it.table.id, Arc::new(it.table.relation(&source.db, seen)))).collect();
        let (saved, mismatches) = (known.unwrap_or_default(), Default::default());
        let mut session = Self { source, connection, outbox, state, saved, catalog, relations, tables, mismatches };
        session.take_in_mark();
        if std::mem::replace(&mut session.state.resync_id, settings.resync_id) != settings.resync_id {
            let asked = session.state.tables.iter_mut().filter(|it| settings.is_resynced(&it.table.route(&source.db)));
            asked.for_each(|table| table.copy_again());
        }
        session.look().await?;
        Ok(session)
    }
}
