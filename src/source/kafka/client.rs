//! The consumer: its settings, its callbacks, and what is asked of the brokers. All of it blocks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientConfig, ClientContext, Offset, Statistics, TopicPartitionList};
use regex_lite::Regex;

use super::iam::Iam;
use super::position::PartitionId;
use super::{Settings, pattern};

const FIRST_CONTACT: Duration = Duration::from_secs(5);
const REQUEST_TIME: Duration = Duration::from_secs(20);
/// What exactly-once rests on.
const FIXED: [(&str, &str); 5] = [
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("auto.offset.reset", "error"),
    ("isolation.level", "read_committed"),
    ("enable.partition.eof", "false"),
];
/// How librdkafka prints a topic's id that it does not know.
const NO_TOPIC_ID: &str = "AAAAAAAAAAAAAAAAAAAAAA";

pub type Client = BaseConsumer<Context>;

/// What the callbacks have been told. They run inside `poll`, and the loop around it acts on this.
#[derive(Default)]
pub struct News {
    pub rebalance: Option<Rebalance>,
    /// The offsets at which fetching has found partitions' ends.
    pub ends: BTreeMap<PartitionId, i64>,
    /// Statistics up to this second may show ends that were found before fetching was moved back.
    stale_until: i64,
    pub trouble: Option<String>,
}

impl News {
    /// What the client had fetched has been thrown away, so the ends that it had found do not hold.
    pub fn forget_ends(&mut self) {
        self.ends.clear();
        self.stale_until = chrono::Utc::now().timestamp() + 1;
    }
}

pub enum Rebalance {
    Assign(Vec<PartitionId>),
    Revoke(Vec<PartitionId>),
}

pub struct Context {
    news: Mutex<News>,
    /// Apart from the news, since it is looked at before each message.
    has_new_topic_id: AtomicBool,
    iam: Option<Iam>,
}

impl Context {
    pub fn news(&self) -> MutexGuard<'_, News> {
        self.news.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// True once after a topic has been made anew.
    #[inline]
    pub fn take_new_topic_id(&self) -> bool {
        self.has_new_topic_id.load(Ordering::Relaxed) && self.has_new_topic_id.swap(false, Ordering::Relaxed)
    }
}

impl ClientContext for Context {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    /// librdkafka goes on at its old offsets in a topic that was made anew, and this line is its only sign of that.
    fn log(&self, _: RDKafkaLogLevel, _: &str, line: &str) {
        if line.contains(" changed id from ") && !line.contains(NO_TOPIC_ID) {
            self.has_new_topic_id.store(true, Ordering::Relaxed);
        }
    }

    fn stats(&self, statistics: Statistics) {
        let mut news = self.news();
        if statistics.time <= news.stale_until {
            return;
        }
        // A partition's figures are brought up to date only while it is fetched from a broker that is up.
        let is_up = |id| statistics.brokers.values().any(|broker| broker.nodeid == id && broker.state == "UP");
        for (name, topic) in statistics.topics {
            let partitions = topic.partitions.into_values().filter(|partition| {
                partition.eof_offset >= 0 && partition.fetch_state == "active" && is_up(partition.broker)
            });
            news.ends.extend(
                partitions.map(|partition| ((name.as_str().into(), partition.partition), partition.eof_offset)),
            );
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        // "All brokers are down" says less than the failure before it.
        let mut news = self.news();
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) || news.trouble.is_none() {
            news.trouble = Some(reason.to_owned());
        }
    }

    fn generate_oauth_token(&self, _: Option<&str>) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        Ok(self
            .iam
            .as_ref()
            .ok_or("only Amazon MSK's tokens can be made; pass -X sasl.mechanism=AWS_MSK_IAM")?
            .token()?)
    }
}

impl ConsumerContext for Context {
    /// The loop answers, since it alone knows the offsets.
    fn rebalance(&self, client: &Client, kind: RDKafkaRespErr, list: &mut TopicPartitionList) {
        let partitions = list.elements().iter().map(|element| (element.topic().into(), element.partition())).collect();
        if kind == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS
            && client.subscription().is_ok_and(|topics| topics.count() > 0)
        {
            self.news().rebalance = Some(Rebalance::Assign(partitions));
            return;
        }
        // A client that is closing waits for an answer, and has no loop around it.
        let _ = match (is_cooperative(client), kind) {
            (true, RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS) => {
                client.incremental_assign(&TopicPartitionList::new())
            }
            (true, _) => client.incremental_unassign(list),
            (false, _) => client.unassign(),
        };
        self.news().rebalance = Some(Rebalance::Revoke(partitions));
    }
}

pub fn is_cooperative(client: &Client) -> bool {
    matches!(client.rebalance_protocol(), rdkafka::consumer::RebalanceProtocol::Cooperative)
}

pub fn create(settings: &Settings) -> Result<Client> {
    let mut config = ClientConfig::new();
    let is_bounded = settings.drains || settings.until.is_some();
    config
        .set("bootstrap.servers", &settings.address.brokers)
        .set("group.id", &settings.group)
        .set("client.id", "alluvium")
        .set("partition.assignment.strategy", "cooperative-sticky")
        .set("session.timeout.ms", "10000")
        .set("heartbeat.interval.ms", "1000")
        .set("topic.metadata.refresh.interval.ms", "30000")
        .set("queued.max.messages.kbytes", (settings.prefetch / 4 / 1024).clamp(1024, 2_000_000).to_string())
        .set("fetch.max.bytes", (settings.prefetch / 8).clamp(1 << 20, 50 << 20).to_string())
        .set("fetch.queue.backoff.ms", "10")
        .set("statistics.interval.ms", if is_bounded { "1000" } else { "0" });
    for (key, value) in &settings.options {
        config.set(if key == "sasl.mechanisms" { "sasl.mechanism" } else { key }, value);
    }
    if settings.iam.is_some() {
        let protocol = config.get("security.protocol").unwrap_or("SASL_SSL").to_owned();
        config.set("sasl.mechanism", "OAUTHBEARER").set("security.protocol", protocol);
    }
    trust_system_authorities(&mut config, |name| std::env::var_os(name).is_some_and(|path| !path.is_empty()));
    // For `Context::log`.
    let debug = config.get("debug").map_or("metadata".to_owned(), |own| format!("metadata,{own}"));
    config.set("debug", debug).set_log_level(RDKafkaLogLevel::Debug);
    FIXED.into_iter().for_each(|(key, value)| _ = config.set(key, value));
    config
        .create_with_context(Context {
            news: Mutex::default(),
            has_new_topic_id: false.into(),
            iam: settings.iam.clone(),
        })
        .map_err(|error| anyhow!(explain(error)))
}

/// The OpenSSL that is built in looks only in /usr/local/ssl. A probe would override OpenSSL's own variables.
fn trust_system_authorities(config: &mut ClientConfig, has_variable: impl Fn(&str) -> bool) {
    let has_property = ["ssl.ca.location", "ssl.ca.pem"].iter().any(|name| config.get(name).is_some());
    if !has_property && !["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter().any(has_variable) {
        config.set("ssl.ca.location", "probe");
    }
}

/// The client's own words for a refused setting would repeat its value, which may be a secret.
fn explain(error: KafkaError) -> String {
    match error {
        KafkaError::ClientConfig(_, why, key, value) => format!(
            "-X {key} is refused: {}; see librdkafka's list of properties",
            why.replace(&format!("\"{value}\""), "…")
        ),
        other => format!("the -X options do not make a usable Kafka client: {other}"),
    }
}

/// Why a property cannot be used, if it cannot.
pub fn refusal(key: &str, value: &str) -> Option<String> {
    match FIXED.iter().find(|(name, own)| *name == key && *own != value) {
        Some((_, own)) => Some(format!("-X {key} must be {own} for each message to land once; leave it out")),
        None => ClientConfig::new().set(key, value).create_native_config().err().map(explain),
    }
}

/// The topics' names and patterns, as the client takes them.
pub fn subscription(settings: &Settings) -> Result<Vec<String>> {
    let written = |topic: &String| if topic.starts_with('^') { pattern::posix(topic) } else { Ok(topic.clone()) };
    settings.address.topics.iter().map(written).collect()
}

/// The partitions of the topics that are to be read. Fails soon if no broker answers.
pub fn partitions(client: &Client, settings: &Settings) -> Result<Vec<PartitionId>> {
    let (started, mut partitions) = (Instant::now(), Vec::new());
    for topic in &subscription(settings)? {
        let pattern = topic.starts_with('^').then(|| Regex::new(topic)).transpose()?;
        let metadata = loop {
            listen(client, Duration::from_millis(1));
            match client
                .fetch_metadata(pattern.is_none().then_some(topic), Duration::from_secs(1) + started.elapsed() / 2)
            {
                Ok(metadata) => break metadata,
                Err(_) if started.elapsed() < FIRST_CONTACT => listen(client, Duration::from_millis(100)),
                Err(error) => {
                    listen(client, Duration::from_millis(300));
                    let why = client.context().news().trouble.take().unwrap_or_else(|| error.to_string());
                    bail!(
                        "cannot reach Kafka at {}: {why}; check the address, and the -X options for TLS and SASL",
                        settings.address.brokers
                    );
                }
            }
        };
        for found in metadata
            .topics()
            .iter()
            .filter(|found| pattern.as_ref().is_none_or(|pattern| pattern.is_match(found.name())))
        {
            if let Some(error) = found.error().filter(|_| pattern.is_none()) {
                bail!(
                    "cannot read the topic {topic:?}: {}; check its name and its ACLs",
                    RDKafkaErrorCode::from(error)
                );
            }
            partitions.extend(found.partitions().iter().map(|partition| (found.name().into(), partition.id())));
        }
    }
    partitions.sort();
    partitions.dedup();
    Ok(partitions)
}

/// Tokens are made, and failures reported, only inside a poll. They wait behind the client's log lines.
fn listen(client: &Client, time: Duration) {
    let started = Instant::now();
    while client.poll(time.saturating_sub(started.elapsed())).is_some() && started.elapsed() < FIRST_CONTACT {}
}

pub fn list(partitions: impl IntoIterator<Item = (PartitionId, Offset)>) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    partitions
        .into_iter()
        .try_for_each(|((topic, number), offset)| list.add_partition_offset(&topic, number, offset))?;
    Ok(list)
}

/// Each partition's first offset, its end, or its first at or after a time in milliseconds if it has one.
pub fn offsets(client: &Client, partitions: &[PartitionId], at: Offset) -> Result<BTreeMap<PartitionId, i64>> {
    if partitions.is_empty() {
        return Ok(BTreeMap::new());
    }
    let found = client.offsets_for_times(list(partitions.iter().map(|id| (id.clone(), at)))?, REQUEST_TIME);
    let found = found.map_err(|error| anyhow!("cannot ask Kafka for the partitions' offsets: {error}"))?;
    let offset = |element: &rdkafka::topic_partition_list::TopicPartitionListElem| match element.offset() {
        Offset::Offset(offset) if element.error().is_ok() => {
            Some(((element.topic().into(), element.partition()), offset))
        }
        _ => None,
    };
    let found: BTreeMap<_, _> = found.elements().iter().filter_map(offset).collect();
    match partitions.iter().find(|id| !found.contains_key(*id) && !matches!(at, Offset::Offset(_))) {
        Some((topic, number)) => bail!("partition {number} of {topic:?} has no leader that gives its offsets"),
        None => Ok(found),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_systems_authorities_are_probed_for_unless_the_user_names_others() {
        for (property, variable, location) in [
            ("security.protocol", "PATH", Some("probe")),
            ("ssl.ca.location", "PATH", Some("own")),
            ("ssl.ca.pem", "PATH", None),
            ("security.protocol", "SSL_CERT_FILE", None),
            ("security.protocol", "SSL_CERT_DIR", None),
        ] {
            let mut config = ClientConfig::new();
            trust_system_authorities(config.set(property, "own"), |name| name == variable);
            assert_eq!(config.get("ssl.ca.location"), location, "{property} {variable}");
        }
    }
}
