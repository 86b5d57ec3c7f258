//! A stream of bytes between two nodes, through NATS, so that they need no route to each other. It carries HTTP.
//!
//! Each end makes up its own name, so no frame of one tunnel fits another. Frames are numbered: if NATS drops one, or
//! an end falls silent, the tunnel breaks. An end sends only as much as the other has room for.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use async_nats::{Message, Request};
use flashpan_host::{lock, random, scaled_timeout};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;

use super::BEAT;
use super::nodes::Node;

const FRAME: usize = 64 << 10;
/// In frames.
const WINDOW: usize = 8;
const MAX_TUNNELS: usize = 16_384;

const DATA: u8 = 0;
/// Half of the window has been passed on.
const CREDIT: u8 = 1;
const ALIVE: u8 = 2;
const END: u8 = 3;

/// By the name of this node's end.
#[derive(Debug, Default)]
pub struct Tunnels(Mutex<HashMap<String, mpsc::Sender<Vec<u8>>>>);

/// An end, by its node and its name.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Address(String, String);

struct End {
    node: Arc<Node>,
    name: String,
    frames: mpsc::Receiver<Vec<u8>>,
}

impl Drop for End {
    fn drop(&mut self) {
        lock(&self.node.tunnels.0).remove(&self.name);
    }
}

impl End {
    fn new(node: &Arc<Node>) -> Result<End> {
        let (name, (sender, frames)) = (hex::encode(random::<12>()), mpsc::channel(64 + 2 * WINDOW));
        let mut all = lock(&node.tunnels.0);
        ensure!(all.len() < MAX_TUNNELS, "this node has {MAX_TUNNELS} connections to others already");
        all.insert(name.clone(), sender);
        Ok(End { node: Arc::clone(node), name, frames })
    }

    fn address(&self) -> Address {
        Address(self.node.id.clone(), self.name.clone())
    }

    fn join(self, other: Address) -> DuplexStream {
        let (ours, theirs) = tokio::io::duplex(FRAME);
        tokio::spawn(async move {
            self.carry(other, theirs).await.inspect_err(|error| tracing::debug!("{error:#}"))
        });
        ours
    }

    async fn carry(mut self, Address(node, name): Address, stream: DuplexStream) -> Result<()> {
        let (cluster, subject) =
            (Arc::clone(&self.node.cluster), format!("flashpan.node.{node}.tunnel.{name}"));
        let (credit, sent) = (Semaphore::new(WINDOW), tokio::sync::Mutex::new(0u64));
        let send = async |kind: u8, bytes: &[u8]| {
            let mut number = sent.lock().await;
            let payload = cluster.seal.close(&subject, [&number.to_be_bytes()[..], &[kind], bytes].concat());
            *number += 1;
            anyhow::Ok(cluster.client.publish(subject.clone(), payload).await?)
        };
        let ((mut reader, mut writer), (arrive, mut arrived)) =
            (tokio::io::split(stream), mpsc::channel(WINDOW));
        let outward = async {
            let mut bytes = Vec::with_capacity(FRAME);
            while reader.read_buf(&mut bytes).await? > 0 {
                credit.acquire().await?.forget();
                send(DATA, &bytes).await?;
                bytes.clear();
            }
            anyhow::Ok(())
        };
        let listening = async {
            for number in 0u64.. {
                let frame = timeout(cluster.lost, self.frames.recv())
                    .await
                    .ok()
                    .flatten()
                    .context("the node fell silent")?;
                match frame.strip_prefix(&number.to_be_bytes()).and_then(<[u8]>::split_first) {
                    Some((&DATA, bytes)) => {
                        arrive.try_send(bytes.to_vec()).context("the node sent too much")?
                    }
                    Some((&CREDIT, _)) => credit.add_permits(WINDOW / 2),
                    Some((&END, _)) => break,
                    Some(_) => {}
                    None => bail!("a frame was lost"),
                }
            }
            // What has come is still to be passed on.
            drop(arrive);
            std::future::pending().await
        };
        let inward = async {
            let mut passed = 0;
            while let Some(bytes) = arrived.recv().await {
                // If the reader has gone, what it wrote last must still go out.
                drop(writer.write_all(&bytes).await);
                passed += 1;
                if passed % (WINDOW / 2) == 0 {
                    send(CREDIT, &[]).await?;
                }
            }
            anyhow::Ok(())
        };
        let beating = async {
            loop {
                tokio::time::sleep(BEAT).await;
                send(ALIVE, &[]).await?;
            }
        };
        let ended = tokio::select! {
            ended = outward => ended,
            ended = listening => ended,
            ended = inward => ended,
            ended = beating => ended,
        };
        drop((reader, writer));
        drop(timeout(BEAT, send(END, &[])).await);
        ended
    }
}

impl Node {
    /// If it fails, nothing has reached the node's server.
    pub async fn dial(self: &Arc<Self>, node: &str) -> Result<DuplexStream> {
        let (cluster, end, subject) = (&self.cluster, End::new(self)?, format!("flashpan.node.{node}.dial"));
        ensure!(cluster.is_connected(), "this node has lost NATS");
        let request = Request::new().payload(cluster.seal.write(&subject, &end.address()));
        let answer = timeout(scaled_timeout(3), cluster.client.send_request(subject, request))
            .await
            .context("it did not answer")??;
        let other = cluster.seal.read(&end.name, &answer.payload)?;
        Ok(end.join(other))
    }

    /// The tunnels that other nodes open to this one.
    pub async fn listen(self: &Arc<Self>) -> Result<mpsc::Receiver<DuplexStream>> {
        let (client, prefix) = (&self.cluster.client, format!("flashpan.node.{}", self.id));
        let mut frames = client.subscribe(format!("{prefix}.tunnel.*")).await?;
        let mut calls = client.subscribe(format!("{prefix}.dial")).await?;
        let (node, (accept, accepted)) = (Arc::clone(self), mpsc::channel(64));
        tokio::spawn(async move {
            while let Some(Message { subject, payload, .. }) = frames.next().await {
                let end =
                    subject.rsplit('.').next().and_then(|name| lock(&node.tunnels.0).get(name).cloned());
                // One that finds no room is missed, which breaks its tunnel alone.
                end.zip(node.cluster.seal.open(&subject, &payload).ok())
                    .map(|(end, frame)| end.try_send(frame));
            }
        });
        let node = Arc::clone(self);
        tokio::spawn(async move {
            while let Some(Message { subject, reply, payload, .. }) = calls.next().await {
                let (seal, Ok(place)) = (&node.cluster.seal, accept.reserve().await) else { return };
                if let (Ok(other), Some(reply), Ok(end)) =
                    (seal.read::<Address>(&subject, &payload), reply, End::new(&node))
                {
                    drop(node.cluster.client.publish(reply, seal.write(&other.1, &end.address())).await);
                    place.send(end.join(other));
                }
            }
        });
        Ok(accepted)
    }
}
