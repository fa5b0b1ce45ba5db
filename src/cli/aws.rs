//! The standard AWS chain. It is consulted only when something is on AWS.

use anyhow::{Result, ensure};

use crate::delta::Aws;

pub async fn load() -> Aws {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    let variables = std::env::vars_os()
        .filter_map(text)
        .filter(|(name, value)| name.starts_with("AWS_") && !value.is_empty())
        .collect();
    Aws { sdk: aws_config::load_from_env().await, variables }
}

/// Writers that lock through DynamoDB do not see a conditional PUT, and may overwrite its commit.
pub fn refuse_dynamodb_locking() -> Result<()> {
    ensure!(
        std::env::var_os("AWS_S3_LOCKING_PROVIDER").is_none_or(|provider| provider.is_empty()),
        "AWS_S3_LOCKING_PROVIDER is set. Alluvium commits with conditional PUTs, and a writer that locks through DynamoDB could overwrite \
         its commits. To move over safely: stop every writer that uses the lock and let it finish, switch any that remain to conditional \
         PUTs, then unset the variable and start Alluvium"
    );
    Ok(())
}
