//! What decoding must ask others for. An outage here is waited out, and is never a reason for a
//! dead letter.

#[cfg(feature = "mongodb")]
mod mongodb;
mod references;
mod registry;

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use serde_json::Value;

pub use self::registry::Registry;
use crate::runtime::World;

#[async_trait]
pub trait Documents: Send + Sync {
    /// The document for each id, if it still exists. Both are in canonical Extended JSON.
    async fn find(&self, db: &str, collection: &str, ids: &[Value]) -> Result<Vec<Option<Value>>>;
}

/// Fails if the database cannot be reached, since the address is then probably wrong.
#[cfg(feature = "mongodb")]
pub async fn connect(url: &str, world: World) -> Result<Arc<dyn Documents>> {
    Ok(Arc::new(mongodb::Database::connect(url, world).await?))
}

#[cfg(not(feature = "mongodb"))]
pub async fn connect(_: &str, _: World) -> Result<Arc<dyn Documents>> {
    anyhow::bail!("this build has no MongoDB driver, so it cannot use --lookup; build it with the feature mongodb")
}
