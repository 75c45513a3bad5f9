import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.producer.internals.BuiltInPartitioner;

/** Reads vectors from standard input, and prints what SaltedRouter and Kafka's client make of them. */
public class Answers {
    static final ObjectMapper JSON =
            new ObjectMapper().disable(DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES);

    public static void main(String[] args) throws IOException {
        JsonNode vectors = JSON.readTree(System.in);
        List<Integer> partitions = new ArrayList<>();
        for (JsonNode vector : vectors.get("partitions")) {
            byte[] key = HexFormat.of().parseHex(vector.get("key_hex").asText());
            partitions.add(BuiltInPartitioner.partitionForKey(key, vector.get("count").asInt()));
        }
        List<Object> cases = new ArrayList<>();
        for (JsonNode vector : vectors.get("cases")) {
            cases.add(answer(vector));
        }
        JSON.writeValue(System.out, Map.of("partitions", partitions, "cases", cases));
    }

    static Object answer(JsonNode vector) {
        SaltedRouter router = new SaltedRouter(vector.get("topic").asText(), vector.get("prefix").asText());
        for (JsonNode record : vector.get("records")) {
            try {
                String value = record.isTextual() ? record.asText() : record.toString();
                router.offer(JSON.readValue(value, SaltedRouter.SaltedSet.class));
            } catch (IOException | IllegalArgumentException refused) {
                System.err.println(refused.getMessage());
            }
        }
        List<String> keys = new ArrayList<>();
        for (JsonNode event : vector.get("events")) {
            long fine = Long.parseLong(event.path("fine").asText("0"), 16);
            keys.add(router.key(event.get("cell").asText(), event.path("entity").textValue(), fine));
        }
        return Map.of("version", router.version(), "keys", keys);
    }
}
