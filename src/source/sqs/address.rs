//! The three ways to name a queue.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub name: String,
    pub region: Option<String>,
    pub account: Option<String>,
    pub url: Option<String>,
}

impl Address {
    /// `None` if the text is not meant as a queue at all.
    pub fn parse(text: &str) -> Option<Result<Self, String>> {
        let owned = |part: &str| Some(part.to_owned());
        let named = |name: &str| Self { name: name.to_owned(), region: None, account: None, url: None };
        let address = match (text.split_once("://"), &text.split(':').collect::<Vec<_>>()[..]) {
            (Some(("sqs", name)), _) => named(name),
            (Some(("https" | "http", rest)), _) => {
                let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
                let labels: Vec<_> = host.split('.').collect();
                let region = labels.windows(3).find_map(|labels| match labels {
                    ["sqs" | "sqs-fips", region, "amazonaws" | "api" | "vpce"] | [region, "queue", "amazonaws"] => {
                        owned(region)
                    }
                    _ => None,
                });
                Self {
                    region,
                    url: owned(text),
                    ..named(path.trim_end_matches('/').rsplit('/').next().unwrap_or_default())
                }
            }
            (_, ["arn", _, "sqs", region, account, name]) => {
                Self { region: owned(region), account: owned(account), ..named(name) }
            }
            _ => return None,
        };
        let stem = address.name.strip_suffix(".fifo").unwrap_or(&address.name);
        let is_valid =
            !stem.is_empty() && stem.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        Some(if is_valid {
            Ok(address)
        } else {
            Err(format!("{:?} is not a queue's name; write sqs://NAME, or the queue's URL or ARN", address.name))
        })
    }

    /// Whether nothing tells it from the other.
    pub fn may_be(&self, other: &Self) -> bool {
        let account = |queue: &Self| {
            queue
                .account
                .clone()
                .or_else(|| Some(queue.url.as_ref()?.trim_end_matches('/').rsplit('/').nth(1)?.to_owned()))
        };
        let agree = |a: Option<String>, b: Option<String>| a.zip(b).is_none_or(|(a, b)| a == b);
        self.name == other.name
            && agree(self.region.clone(), other.region.clone())
            && agree(account(self), account(other))
    }

    pub fn is_fifo(&self) -> bool {
        is_fifo(&self.name)
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "sqs://{}", self.name)
    }
}

pub fn is_fifo(name: &str) -> bool {
    name.ends_with(".fifo")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_or_an_arn_gives_the_region() {
        for text in [
            "https://sqs.eu-west-1.amazonaws.com/123/orders.fifo",
            "https://eu-west-1.queue.amazonaws.com/123/orders.fifo",
            "arn:aws:sqs:eu-west-1:123:orders.fifo",
        ] {
            let address = Address::parse(text).unwrap().unwrap();
            assert_eq!((address.region.as_deref(), address.is_fifo()), (Some("eu-west-1"), true), "{text}");
        }
        assert!(Address::parse("sqs://a/b").unwrap().is_err());
        assert!(Address::parse("orders.jsonl").is_none());
    }
}
