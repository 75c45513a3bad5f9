import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/**
 * Gives Kafka keys under a geowatch salted set. One file for Java 17, with no dependencies.
 *
 * <p>Bind each record of the set's topic to {@link SaltedSet} with your JSON library, ignoring
 * unknown fields, and pass it to {@link #offer} in offset order. Any thread may call {@link #key}.
 */
public final class SaltedRouter {
    private static final int FORMAT = 1;
    private static final int CHILDREN = 7;

    /** A null separator means ":". */
    public record Entry(String cell, String by, List<Integer> salts, String separator) {}

    public record SaltedSet(int format, String topic, long version, List<Entry> entries) {}

    private record Route(boolean split, List<String> keys) {}

    private final String topic;
    private final String prefix;
    private volatile Map<String, Route> routes = Map.of();
    private long version;

    /** {@code topic} is the one that the keys are for; {@code prefix} is "" or a version such as "v2:". */
    public SaltedRouter(String topic, String prefix) {
        this.topic = topic;
        this.prefix = prefix;
    }

    public synchronized long version() {
        return version;
    }

    /**
     * Uses the set if it is for this topic and has a higher version, so the earliest wins a tie.
     *
     * @throws IllegalArgumentException if such a set is not valid; the old set stays in use
     */
    public synchronized boolean offer(SaltedSet set) {
        if (set == null || !topic.equals(set.topic()) || set.version() <= version) {
            return false;
        }
        if (set.format() != FORMAT || set.entries() == null) {
            throw new IllegalArgumentException("version " + set.version() + " is not in format " + FORMAT);
        }
        Map<String, Route> next = new HashMap<>();
        for (Entry entry : set.entries()) {
            Route route = route(entry);
            if (next.put(entry.cell(), route) != null) {
                throw new IllegalArgumentException("cell " + entry.cell() + " is listed twice");
            }
        }
        routes = next;
        version = set.version();
        return true;
    }

    /**
     * @param cell the event's cell; H3 in lower-case hex
     * @param entity the id whose events must stay in order, else the event's id; null counts as ""
     * @param fine the H3 index of the event's point, one resolution finer than the cell; 0 if unknown
     */
    public String key(String cell, String entity, long fine) {
        Route route = routes.get(cell);
        if (route == null) {
            return prefix + cell;
        }
        if (route.split()) {
            int child = (int) (fine >>> 3 * (14 - resolution(cell))) & 7;
            if (child == CHILDREN) {
                throw new IllegalArgumentException("fine must be one resolution finer than " + cell);
            }
            return route.keys().get(child);
        }
        byte[] id = (entity == null ? "" : entity).getBytes(StandardCharsets.UTF_8);
        return route.keys().get((murmur2(id) & 0x7fffffff) % route.keys().size());
    }

    private Route route(Entry entry) {
        if (!usable(entry)) {
            throw new IllegalArgumentException("damaged entry: " + entry);
        }
        String stem = prefix + entry.cell() + (entry.separator() == null ? ":" : entry.separator());
        return new Route(entry.by().equals("child"), entry.salts().stream().map(salt -> stem + salt).toList());
    }

    private static boolean usable(Entry entry) {
        if (entry == null || entry.cell() == null || entry.salts() == null || entry.salts().isEmpty()) {
            return false;
        }
        if (entry.salts().stream().anyMatch(salt -> salt == null || salt < 0)) {
            return false;
        }
        if ("child".equals(entry.by())) {
            return entry.salts().size() == CHILDREN && entry.cell().matches("8[0-9a-e][0-9a-f]{13}");
        }
        return "entity".equals(entry.by());
    }

    private static int resolution(String cell) {
        return Character.digit(cell.charAt(1), 16);
    }

    /** The same function as Kafka's {@code Utils.murmur2}, which is not public API. */
    static int murmur2(byte[] data) {
        final int mix = 0x5bd1e995;
        ByteBuffer words = ByteBuffer.wrap(data).order(ByteOrder.LITTLE_ENDIAN);
        int state = 0x9747b28c ^ data.length;
        while (words.remaining() >= 4) {
            int word = words.getInt() * mix;
            state = state * mix ^ (word ^ word >>> 24) * mix;
        }
        if (words.hasRemaining()) {
            for (int shift = 0; words.hasRemaining(); shift += 8) {
                state ^= Byte.toUnsignedInt(words.get()) << shift;
            }
            state *= mix;
        }
        state = (state ^ state >>> 13) * mix;
        return state ^ state >>> 15;
    }
}
