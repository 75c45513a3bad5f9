import java.net.URI;
import java.net.URLDecoder;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.util.*;
import java.util.stream.Collectors;
import javax.crypto.Mac;
import javax.crypto.spec.SecretKeySpec;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;

/** Checks an MSK login's Signature Version 4. The folder `keys` has a file with each access key's secret. */
public class IamVerifier implements AuthenticateCallbackHandler {
    record Token(String value, String principalName) implements OAuthBearerToken {
        public Set<String> scope() { return Set.of(); }
        public long lifetimeMs() { return System.currentTimeMillis() + 900_000; }
        public Long startTimeMs() { return null; }
    }

    private Path keys;

    public void configure(Map<String, ?> configs, String mechanism, List<AppConfigurationEntry> entries) {
        keys = Path.of((String) entries.get(0).getOptions().get("keys"));
    }

    public void handle(Callback[] callbacks) {
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerValidatorCallback login) {
                try {
                    login.token(new Token(login.tokenValue(), verifiedKey(login.tokenValue())));
                } catch (Exception refused) {
                    login.error("invalid_token", null, null);
                }
            }
        }
    }

    private String verifiedKey(String token) throws Exception {
        URI url = URI.create(new String(Base64.getUrlDecoder().decode(token), StandardCharsets.UTF_8));
        Map<String, String> query = new TreeMap<>();
        for (String pair : url.getRawQuery().split("&")) query.put(pair.split("=")[0], pair.split("=")[1]);
        String signature = query.remove("X-Amz-Signature");
        query.remove("User-Agent");
        String[] credential = URLDecoder.decode(query.get("X-Amz-Credential"), StandardCharsets.UTF_8).split("/", 2);
        String signedQuery = query.entrySet().stream().map(Object::toString).collect(Collectors.joining("&"));
        String request = String.join("\n", "GET", "/", signedQuery, "host:" + url.getHost(), "", "host", sha256(""));
        byte[] key = ("AWS4" + Files.readString(keys.resolve(credential[0]))).getBytes(StandardCharsets.UTF_8);
        for (String part : credential[1].split("/")) key = hmac(key, part);
        String text = String.join("\n", "AWS4-HMAC-SHA256", query.get("X-Amz-Date"), credential[1], sha256(request));
        if (!HexFormat.of().formatHex(hmac(key, text)).equals(signature)
                || !credential[1].endsWith("/eu-west-1/kafka-cluster/aws4_request")
                || !query.get("Action").equals("kafka-cluster%3AConnect")) {
            throw new SecurityException();
        }
        return credential[0];
    }

    private static String sha256(String text) throws Exception {
        return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(text.getBytes(StandardCharsets.UTF_8)));
    }

    private static byte[] hmac(byte[] key, String text) throws Exception {
        Mac mac = Mac.getInstance("HmacSHA256");
        mac.init(new SecretKeySpec(key, "HmacSHA256"));
        return mac.doFinal(text.getBytes(StandardCharsets.UTF_8));
    }

    public void close() {}
}
