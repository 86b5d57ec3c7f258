//! Carries a byte stream between two nodes through NATS, so that they need no route to each other. It is used for HTTP.
//!
//! Each endpoint picks a random name, so no frame of one tunnel is valid in another. Frames are numbered: if NATS drops
//! one, or an endpoint falls silent, the tunnel breaks. An endpoint sends only as much as the other has granted credit for.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use async_nats::{Message, Request, Subscriber};
use flashpan_host::{random, scaled_timeout};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::sync::{Mutex, Semaphore, mpsc};
use tokio::time::timeout;

use super::node::Node;
use crate::cluster::Cluster;
use crate::heartbeat::HEARTBEAT_INTERVAL;

const MAX_FRAME_BYTES: usize = 64 << 10;
/// An endpoint may have this many data frames in flight, which is also the most that waits for a slow reader.
const WINDOW_FRAMES: usize = 4;

/// A frame of this kind carries bytes of the stream.
const DATA: u8 = 0;
/// A frame of this kind says that half of the window has been delivered, and may be used again.
const CREDIT: u8 = 1;
/// A frame of this kind only shows that its sender is alive.
const KEEPALIVE: u8 = 2;
/// A frame of this kind closes the tunnel.
const END: u8 = 3;

/// A `TunnelAddress` identifies one endpoint in the cluster. Its wire form is a pair.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "(String, String)", into = "(String, String)")]
pub(crate) struct TunnelAddress {
    node_id: String,
    endpoint: String,
}

impl From<(String, String)> for TunnelAddress {
    fn from((node_id, endpoint): (String, String)) -> Self {
        TunnelAddress { node_id, endpoint }
    }
}

impl From<TunnelAddress> for (String, String) {
    fn from(address: TunnelAddress) -> Self {
        (address.node_id, address.endpoint)
    }
}

/// A `TunnelEndpoint` is this node's end of one tunnel. It is registered until it is dropped.
struct TunnelEndpoint {
    node: Arc<Node>,
    name: String,
    incoming_frames: mpsc::Receiver<Vec<u8>>,
}

impl Drop for TunnelEndpoint {
    fn drop(&mut self) {
        self.node.tunnels.remove(&self.name);
    }
}

impl TunnelEndpoint {
    fn register(node: &Arc<Node>) -> TunnelEndpoint {
        let name = hex::encode(random::<12>());
        let (frame_queue, incoming_frames) = mpsc::channel(64 + 2 * WINDOW_FRAMES);
        node.tunnels.insert(name.clone(), frame_queue);
        TunnelEndpoint { node: Arc::clone(node), name, incoming_frames }
    }

    fn address(&self) -> TunnelAddress {
        TunnelAddress { node_id: self.node.id.clone(), endpoint: self.name.clone() }
    }

    /// Starts a task that relays between `peer` and the stream that is returned.
    fn connect(self, peer: TunnelAddress) -> DuplexStream {
        let (caller_side, relay_side) = tokio::io::duplex(MAX_FRAME_BYTES);
        tokio::spawn(async move {
            if let Err(error) = self.relay(peer, relay_side).await {
                tracing::debug!("{error:#}");
            }
        });
        caller_side
    }

    /// Relays in both directions until either side closes or the tunnel breaks.
    async fn relay(mut self, peer: TunnelAddress, stream: DuplexStream) -> Result<()> {
        let sender = FrameSender {
            cluster: Arc::clone(&self.node.cluster),
            subject: format!("flashpan.node.{}.tunnel.{}", peer.node_id, peer.endpoint),
            next_number: Mutex::new(0),
        };
        let credit = Semaphore::new(WINDOW_FRAMES);
        let (reader, writer) = tokio::io::split(stream);
        let (data_queue, received_data) = mpsc::channel(WINDOW_FRAMES);
        let result = tokio::select! {
            result = send_data(reader, &sender, &credit) => result,
            result = self.receive_frames(data_queue, &credit) => result,
            result = deliver_data(received_data, writer, &sender) => result,
            result = send_keepalives(&sender) => result,
        };
        let _ = timeout(HEARTBEAT_INTERVAL, sender.send(END, &[])).await;
        result
    }

    /// Checks the order of the incoming frames and acts on each. Returns only if the tunnel breaks.
    async fn receive_frames(&mut self, data_queue: mpsc::Sender<Vec<u8>>, credit: &Semaphore) -> Result<()> {
        for number in 0u64.. {
            let frame = timeout(self.node.cluster.node_timeout, self.incoming_frames.recv())
                .await
                .ok()
                .flatten()
                .context("the node fell silent")?;
            match frame.strip_prefix(&number.to_be_bytes()).and_then(<[u8]>::split_first) {
                Some((&DATA, bytes)) => {
                    data_queue.try_send(bytes.to_vec()).context("the node sent too much")?
                }
                Some((&CREDIT, _)) => credit.add_permits(WINDOW_FRAMES / 2),
                Some((&END, _)) => break,
                Some(_) => {}
                None => bail!("a frame was lost"),
            }
        }
        // The data that has arrived must still be delivered, so `deliver_data` ends the tunnel.
        drop(data_queue);
        std::future::pending().await
    }
}

/// A `FrameSender` numbers, encrypts and publishes the frames of one direction.
struct FrameSender {
    cluster: Arc<Cluster>,
    subject: String,
    /// This lock is held while a frame is published, which keeps the frames in order.
    next_number: Mutex<u64>,
}

impl FrameSender {
    async fn send(&self, kind: u8, bytes: &[u8]) -> Result<()> {
        let mut number = self.next_number.lock().await;
        let frame = [&number.to_be_bytes()[..], &[kind], bytes].concat();
        let payload = self.cluster.cipher.encrypt(&self.subject, frame);
        *number += 1;
        Ok(self.cluster.client.publish(self.subject.clone(), payload).await?)
    }
}

/// Sends what the local side writes, as far as the peer's credit allows, until the local side closes.
async fn send_data(
    mut reader: ReadHalf<DuplexStream>,
    sender: &FrameSender,
    credit: &Semaphore,
) -> Result<()> {
    let mut bytes = Vec::with_capacity(MAX_FRAME_BYTES);
    while reader.read_buf(&mut bytes).await? > 0 {
        credit.acquire().await?.forget();
        sender.send(DATA, &bytes).await?;
        bytes.clear();
    }
    Ok(())
}

/// Writes the peer's data to the local side, and grants the peer credit for more.
async fn deliver_data(
    mut received_data: mpsc::Receiver<Vec<u8>>,
    mut writer: WriteHalf<DuplexStream>,
    sender: &FrameSender,
) -> Result<()> {
    let mut delivered = 0;
    while let Some(bytes) = received_data.recv().await {
        // If the local side has gone, what it wrote last must still go out, so this failure does not end the tunnel.
        let _ = writer.write_all(&bytes).await;
        delivered += 1;
        if delivered % (WINDOW_FRAMES / 2) == 0 {
            sender.send(CREDIT, &[]).await?;
        }
    }
    Ok(())
}

async fn send_keepalives(sender: &FrameSender) -> Result<()> {
    loop {
        tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        sender.send(KEEPALIVE, &[]).await?;
    }
}

impl Node {
    /// Opens a tunnel to another node. If this fails, nothing has reached that node's HTTP server.
    pub async fn dial(self: &Arc<Self>, node_id: &str) -> Result<DuplexStream> {
        let cluster = &self.cluster;
        let endpoint = TunnelEndpoint::register(self);
        let subject = format!("flashpan.node.{node_id}.dial");
        ensure!(cluster.is_connected(), "this node has lost NATS");
        let request = Request::new().payload(cluster.cipher.encrypt_json(&subject, &endpoint.address()));
        let reply = timeout(scaled_timeout(3), cluster.client.send_request(subject, request))
            .await
            .context("it did not answer")??;
        let peer = cluster.cipher.decrypt_json(&endpoint.name, &reply.payload)?;
        Ok(endpoint.connect(peer))
    }

    /// Starts to receive frames, and returns the queue of the tunnels that other nodes open to this one.
    pub fn listen<'a>(self: &'a Arc<Self>) -> BoxFuture<'a, Result<mpsc::Receiver<DuplexStream>>> {
        Box::pin(async move {
            let client = &self.cluster.client;
            let frames = client.subscribe(format!("flashpan.node.{}.tunnel.*", self.id)).await?;
            let dials = client.subscribe(format!("flashpan.node.{}.dial", self.id)).await?;
            let (backlog, accepted) = mpsc::channel(64);
            tokio::spawn(Arc::clone(self).route_frames(frames));
            tokio::spawn(Arc::clone(self).accept_tunnels(dials, backlog));
            Ok(accepted)
        })
    }

    async fn route_frames(self: Arc<Self>, mut frames: Subscriber) {
        while let Some(Message { subject, payload, .. }) = frames.next().await {
            if let Some(queue) = subject.rsplit('.').next().and_then(|name| self.tunnels.get(name))
                && let Ok(frame) = self.cluster.cipher.decrypt(&subject, &payload)
            {
                // A frame that finds its queue full is dropped, which breaks only its own tunnel.
                let _ = queue.try_send(frame);
            }
        }
    }

    async fn accept_tunnels(self: Arc<Self>, mut dials: Subscriber, backlog: mpsc::Sender<DuplexStream>) {
        let cipher = &self.cluster.cipher;
        while let Some(Message { subject, reply, payload, .. }) = dials.next().await {
            let Ok(backlog_permit) = backlog.reserve().await else { return };
            if let Ok(peer) = cipher.decrypt_json::<TunnelAddress>(&subject, &payload)
                && let Some(reply_subject) = reply
            {
                let endpoint = TunnelEndpoint::register(&self);
                let address = cipher.encrypt_json(&peer.endpoint, &endpoint.address());
                let _ = self.cluster.client.publish(reply_subject, address).await;
                backlog_permit.send(endpoint.connect(peer));
            }
        }
    }
}
