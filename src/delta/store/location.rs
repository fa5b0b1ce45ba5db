//! Where a table is.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Folder(PathBuf),
    S3 { bucket: String, prefix: String },
}

impl Location {
    pub fn is_s3(&self) -> bool {
        matches!(self, Self::S3 { .. })
    }
}

/// The scheme and the rest of what was likely meant as a URL, such as `s3:/lake/orders`.
pub fn mistyped_url(text: &str) -> Option<(&'static str, &str)> {
    ["s3a", "s3", "sqs", "kinesis", "kafka", "gs", "abfss", "file"].into_iter().find_map(|scheme| {
        let (start, rest) = text.trim_start().split_at_checked(scheme.len())?;
        let is_url = start.eq_ignore_ascii_case(scheme) && [":", "//", ";/"].iter().any(|sign| rest.starts_with(sign));
        is_url.then(|| (scheme, rest.trim_start_matches([':', ';', '/', '\\'])))
    })
}

impl FromStr for Location {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once("://") {
            _ if text.is_empty() => Err("a table is a folder or s3://bucket/prefix".to_owned()),
            None if let Some((scheme, rest)) = mistyped_url(text) => {
                Err(format!("did you mean {scheme}://{rest}? For a folder of that name, write ./{text}"))
            }
            None => Ok(Self::Folder(text.into())),
            Some(("s3" | "s3a", rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                if bucket.is_empty()
                    || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
                {
                    return Err(format!("{bucket:?} is not a bucket's name; write s3://bucket/prefix"));
                }
                Ok(Self::S3 { bucket: bucket.to_owned(), prefix: prefix.trim_matches('/').to_owned() })
            }
            Some(("file", _)) => {
                let path = url::Url::parse(text).ok().and_then(|url| url.to_file_path().ok());
                path.map(Self::Folder).ok_or_else(|| "a file URL is written file:///path".to_owned())
            }
            Some((scheme, _)) => {
                Err(format!("{scheme}:// is not supported; a table is a folder or s3://bucket/prefix"))
            }
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}
