//! A TCP stream that is read in batches while it is busy. Waking up costs more CPU than handling an event does, so the
//! socket leaves the reactor for a few milliseconds whenever that delays little. A quiet one is read at once.

use std::{
    io::{self, ErrorKind::WouldBlock, IoSlice, Read, Write},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use hyper_util::client::legacy::connect::{Connected, Connection};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader, ReadBuf},
    net::TcpStream,
    time::{Instant, Sleep, sleep},
};

const LONGEST_REST: Duration = Duration::from_millis(10);
/// So many batches in quick succession, with nothing sent in return, are events that concern nobody.
const STREAK: u32 = 6;
/// A batch of this size is worth its wake-up, and resting would only close the sender's window.
const LARGE_BATCH: usize = 128 << 10;

/// The requests that await an answer from one server, and how long answers have been taking.
#[derive(Default)]
pub(super) struct Load {
    waiting: usize,
    latency: Duration,
}

pub(super) struct Waiting<'a>(&'a Mutex<Load>, Instant);

impl<'a> Waiting<'a> {
    pub(super) fn new(load: &'a Mutex<Load>) -> Self {
        load.lock().waiting += 1;
        Self(load, Instant::now())
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut load = self.0.lock();
        load.waiting -= 1;
        load.latency = (load.latency * 3 + self.1.elapsed()) / 4;
    }
}

/// How long to leave a socket unread after a batch, if at all. Answers are held up by an eighth at most.
fn rest(load: &Load, batch: usize, streak: u32) -> Option<Duration> {
    let rest = match load.waiting {
        _ if batch == 0 || batch >= LARGE_BATCH => Duration::ZERO,
        0 if streak >= STREAK => LONGEST_REST,
        0..4 => Duration::ZERO,
        _ => LONGEST_REST.min(load.latency / 8),
    };
    // Timers count whole milliseconds, and round up.
    rest.checked_sub(Duration::from_millis(1))
}

enum Stream {
    Watched(TcpStream),
    Resting(std::net::TcpStream),
    /// It could not be moved from one state to the other.
    Lost,
}

struct Paced {
    stream: Stream,
    rested: Pin<Box<Sleep>>,
    load: Arc<Mutex<Load>>,
    /// The bytes read since the socket was last found empty, and when that was.
    batch: usize,
    emptied: Instant,
    streak: u32,
    /// A write waits for room, and only the reactor can tell it.
    blocked: bool,
}

impl Paced {
    fn watched(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        self.stream = match std::mem::replace(&mut self.stream, Stream::Lost) {
            Stream::Resting(stream) => Stream::Watched(TcpStream::from_std(stream)?),
            other => other,
        };
        match &mut self.stream {
            Stream::Watched(stream) => Ok(Pin::new(stream)),
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    /// Ends a batch. Returns whether a rest has begun.
    fn try_rest(&mut self) -> io::Result<bool> {
        let (batch, now) = (std::mem::take(&mut self.batch), Instant::now());
        if batch > 0 {
            let is_quick = now - std::mem::replace(&mut self.emptied, now) < 2 * LONGEST_REST;
            self.streak = if is_quick { self.streak.saturating_add(1) } else { 0 };
        }
        let Some(rest) = rest(&self.load.lock(), batch, self.streak).filter(|_| !self.blocked) else {
            return Ok(false);
        };
        self.rested.as_mut().reset(now + rest);
        self.stream = match std::mem::replace(&mut self.stream, Stream::Lost) {
            Stream::Watched(stream) => Stream::Resting(stream.into_std()?),
            other => other,
        };
        Ok(true)
    }
}

impl AsyncRead for Paced {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (this, before) = (&mut *self, buffer.filled().len());
        loop {
            let read = match &mut this.stream {
                Stream::Resting(stream) => {
                    ready!(this.rested.as_mut().poll(cx));
                    match stream.read(buffer.initialize_unfilled()) {
                        Err(error) if error.kind() == WouldBlock => Poll::Pending,
                        read => Poll::Ready(read.map(|length| buffer.advance(length))),
                    }
                }
                _ => this.watched()?.poll_read(cx, buffer),
            };
            if read.is_ready() {
                this.batch += buffer.filled().len() - before;
                return read;
            }
            if !this.try_rest()? {
                if matches!(this.stream, Stream::Watched(_)) {
                    return Poll::Pending;
                }
                this.watched()?;
            }
        }
    }
}

/// The stream under TLS, which would read a few kilobytes at a time.
pub(super) struct Socket(BufReader<Paced>);

impl Socket {
    pub(super) fn new(stream: TcpStream, load: Arc<Mutex<Load>>) -> Self {
        let (stream, rested, emptied) = (Stream::Watched(stream), Box::pin(sleep(Duration::ZERO)), Instant::now());
        Self(BufReader::with_capacity(
            32 << 10,
            Paced { stream, rested, load, batch: 0, emptied, streak: 0, blocked: false },
        ))
    }
}

impl Connection for Socket {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let paced = self.0.get_mut();
        paced.streak = 0;
        if let Stream::Resting(stream) = &mut paced.stream {
            match stream.write_vectored(parts) {
                // The reader is still woken by its timer, and then finds the socket watched.
                Err(error) if error.kind() == WouldBlock => {}
                written => return Poll::Ready(written),
            }
        }
        let written = paced.watched()?.poll_write_vectored(cx, parts);
        paced.blocked = written.is_pending();
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.get_mut().watched()?.poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_busy_socket_rests_and_only_for_a_part_of_what_answers_take() {
        let rest = |waiting, millis, batch, streak| {
            let rest = rest(&Load { waiting, latency: Duration::from_millis(millis) }, batch, streak);
            rest.map(|rest| rest.as_millis())
        };
        assert_eq!([rest(0, 40, 100, 1), rest(1, 40, 100, 99), rest(16, 4, 100, 0)], [None; 3]);
        assert_eq!([rest(0, 40, 0, 99), rest(0, 40, LARGE_BATCH, 99)], [None; 2]);
        assert_eq!([rest(0, 4, 100, 99), rest(16, 40, 100, 0), rest(16, 9000, 100, 0)], [Some(9), Some(4), Some(9)]);
    }
}
