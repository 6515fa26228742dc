//! Relays one watch, whole events at a time and in order, so that a test can lag, cut, silence or expire it.

use std::collections::VecDeque;

use anyhow::{Result, anyhow};
use bytes::{Bytes, BytesMut};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use tokio::{sync::mpsc, time::Instant};

use super::{
    Request,
    relay::{Relay, Response, expired_event},
};

#[derive(Clone, Copy)]
pub(super) enum Order {
    Cut,
    Silence,
    Expire,
}

type Caller = mpsc::UnboundedSender<Result<Bytes>>;

impl Relay {
    pub(super) fn stream(&self, watch: Request, response: http::Response<Incoming>) -> Response {
        let (head, upstream) = response.into_parts();
        let in_lines = !head.headers.contains_key(CONTENT_ENCODING)
            && head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"));
        let (caller, mut chunks) = mpsc::unbounded_channel();
        let (order, orders) = mpsc::unbounded_channel();
        self.traffic.books().watches.insert(watch.id, (watch.clone(), order));
        let relay = self.clone();
        tokio::spawn(async move {
            relay.pump(&watch, upstream, in_lines, orders, caller).await;
            relay.traffic.books().watches.remove(&watch.id);
        });
        let frames = futures::stream::poll_fn(move |cx| chunks.poll_recv(cx).map_ok(Frame::data));
        Response::from_parts(head, StreamBody::new(frames).boxed_unsync())
    }

    async fn pump(
        &self,
        watch: &Request,
        mut upstream: Incoming,
        in_lines: bool,
        mut orders: mpsc::UnboundedReceiver<Order>,
        caller: Caller,
    ) {
        let mut partial = BytesMut::new();
        let mut queue = VecDeque::<(Instant, Result<Bytes>)>::new();
        let (mut ended, mut silenced) = (false, false);
        while silenced || !ended || !queue.is_empty() {
            let oldest = queue.front().map(|(arrived, _)| *arrived);
            tokio::select! {
                // An order given before a fault is lifted must beat the events that the fault held.
                biased;
                () = caller.closed() => return,
                Some(order) = orders.recv() => match order {
                    Order::Cut => return drop(caller.send(Err(anyhow!("the test cut this watch")))),
                    Order::Expire => return drop(caller.send(Ok(expired_event()))),
                    Order::Silence => silenced = true,
                },
                () = self.script.detain_event(watch, oldest.unwrap_or_else(Instant::now)),
                    if oldest.is_some() && !silenced =>
                {
                    queue.pop_front().map(|(_, chunk)| caller.send(chunk));
                }
                frame = upstream.frame(), if !ended && !silenced => match frame {
                    Some(Ok(frame)) => {
                        let data = frame.into_data().unwrap_or_default();
                        self.traffic.amend(watch.id, |record| record.response_bytes += data.len());
                        partial.extend_from_slice(&data);
                        let tail = data.iter().rev().position(|&byte| byte == b'\n' || !in_lines);
                        if let Some(tail) = tail {
                            queue.push_back((Instant::now(), Ok(partial.split_to(partial.len() - tail).freeze())));
                        }
                    }
                    Some(Err(error)) => {
                        queue.push_back((Instant::now(), Err(error.into())));
                        ended = true;
                    }
                    None => ended = true,
                },
            }
        }
    }
}
